//! Reads server-sent events.

use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::{PATIENCE, Value, text};

pub struct Events {
    body: Incoming,
    unread: Vec<u8>,
}

impl Events {
    pub fn new(body: Incoming) -> Self {
        Self { body, unread: Vec::new() }
    }

    /// `None` once the response has ended or is broken.
    pub async fn line(&mut self) -> Option<String> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                return Some(String::from_utf8(self.unread.drain(..=searched + end).collect()).unwrap());
            }
            searched = self.unread.len();
            let frame = tokio::time::timeout(PATIENCE, self.body.frame()).await.expect("nothing came")?.ok()?;
            self.unread.extend(frame.into_data().ok()?);
        }
    }

    /// An event's name, which is empty for a message, and its data.
    pub async fn next(&mut self) -> Option<(String, Value)> {
        let read = async {
            let mut name = String::new();
            loop {
                match self.line().await?.split_once(": ") {
                    Some(("event", value)) => name = value.trim().into(),
                    Some(("data", value)) => return Some((name, serde_json::from_str(value).unwrap())),
                    _ => {}
                }
            }
        };
        tokio::time::timeout(PATIENCE, read).await.expect("no event came")
    }

    /// A message's body, or else as in `missed: slow` and `end: forbidden`.
    pub async fn next_in_brief(&mut self) -> String {
        let (name, data) = self.next().await.expect("the stream has ended");
        match &*name {
            "" => text(&data["body"]).into(),
            "missed" => format!("missed: {}", text(&data["cause"])),
            _ => format!("{name}: {}", text(&data["code"])),
        }
    }
}
