//! A command's standard output, as the reply to its message.

use std::{
    fs::File,
    io::{self, Read, Seek},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::time::sleep;

use crate::{api::model::request::ReplyBody, cli::client::publish::input::MAX_BODY_BYTES, json::BodyEncoding};

const CHECK_EVERY: Duration = Duration::from_millis(50);

/// It is a file, because a pipe would stay open in any process that the command leaves behind.
pub struct Output(pub File);

impl Output {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("reply", MemfdFlags::CLOEXEC)?.into()))
    }

    fn check_size(&self) -> io::Result<()> {
        match self.0.metadata()?.len() > MAX_BODY_BYTES as u64 {
            true => Err(io::Error::other(format!("the command wrote over {} MiB for its reply", MAX_BODY_BYTES >> 20))),
            false => Ok(()),
        }
    }

    /// Returns once the command has written too much.
    pub async fn overflow(&self) -> io::Error {
        loop {
            sleep(CHECK_EVERY).await;
            if let Err(error) = self.check_size() {
                return error;
            }
        }
    }

    pub fn into_reply(mut self, receipt: &str, content_type: Option<String>) -> io::Result<ReplyBody> {
        self.check_size()?;
        let mut bytes = Vec::new();
        self.0.rewind()?;
        self.0.take(MAX_BODY_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(ReplyBody {
            receipt: receipt.into(),
            body: Some(BASE64_STANDARD.encode(bytes)),
            body_encoding: Some(BodyEncoding::Base64),
            content_type,
            ..ReplyBody::default()
        })
    }
}
