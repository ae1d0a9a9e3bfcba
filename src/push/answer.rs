//! Reads an endpoint's answer, within bounds, and says what it means.

use std::{
    error::Error as _,
    io,
    time::{Duration, SystemTime},
};

use reqwest::{RequestBuilder, Response, StatusCode};
use tokio::time::timeout;

use super::throttle::Health;
use crate::{
    components::Components,
    endpoint::Endpoint,
    error::{Code, Error, Result},
    message::{Draft, duration::show, headers_from_json},
    quota::Permit,
};

/// This much of a body that is no reply is read, so that its connection can be used again.
const MAX_SKIMMED: usize = 16 << 10;
const SKIM_FOR: Duration = Duration::from_secs(1);
const EXCERPT_CHARS: usize = 200;

/// The permit covers the body.
pub type Reply = (Draft, Permit);

pub struct Answer {
    pub status: Option<u16>,
    pub health: Health,
    /// It has `Consign-Settle: reject`.
    pub rejects: bool,
    /// The status, or why there is none. It has no text of the endpoint's, so it may be logged.
    pub summary: String,
    /// The same, with the start of a failure's body.
    pub reason: String,
    /// For a success, if the message has a `reply_to`.
    pub reply: Option<Result<Reply>>,
}

impl Answer {
    pub async fn of(request: RequestBuilder, endpoint: &Endpoint, wants_reply: bool, components: &Components) -> Self {
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) => return Self::missing(&error, endpoint),
        };
        let status = response.status();
        let rejects = header(&response, "consign-settle").eq_ignore_ascii_case("reject");
        let health = match status {
            _ if rejects => Health::Refusal,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Health::Busy { retry_after: retry_after(header(&response, "retry-after"), SystemTime::now()) }
            }
            _ if status.is_success() => Health::Success,
            _ => Health::Refusal,
        };
        let summary = format!("HTTP {}", status.as_u16());
        let mut answer =
            Self { status: Some(status.as_u16()), health, rejects, reason: summary.clone(), summary, reply: None };
        if health == Health::Success && wants_reply {
            answer.reply = Some(read_reply(response, endpoint, components).await);
            return answer;
        }
        let mut start = Vec::new();
        let skim = async {
            while start.len() < MAX_SKIMMED
                && let Ok(Some(chunk)) = response.chunk().await
            {
                start.extend_from_slice(&chunk[..chunk.len().min(MAX_SKIMMED)]);
            }
        };
        let _ = timeout(SKIM_FOR, skim).await;
        if health != Health::Success && !start.trim_ascii().is_empty() {
            answer.reason += &format!(": {}", excerpt(&endpoint.redact(&String::from_utf8_lossy(&start))));
        }
        answer
    }

    /// The library's own text would have the endpoint's URL.
    fn missing(error: &reqwest::Error, endpoint: &Endpoint) -> Self {
        let (health, summary) = if error.is_timeout() && !error.is_connect() {
            (Health::Timeout, format!("no answer within {}", show(endpoint.timeout)))
        } else {
            let what = if error.is_connect() { "no connection" } else { "no answer" };
            (Health::Unreachable, format!("{what}: {}", cause(error, endpoint)))
        };
        Self { status: None, health, rejects: false, reason: summary.clone(), summary, reply: None }
    }
}

/// The innermost error, such as "Connection refused" or "invalid peer certificate".
fn cause(error: &reqwest::Error, endpoint: &Endpoint) -> String {
    let innermost = std::iter::successors(error.source(), |error| (*error).source()).last();
    let text = innermost.map_or_else(|| io::ErrorKind::Other.to_string(), ToString::to_string);
    excerpt(&endpoint.redact(&text))
}

/// Empty if it is missing.
fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim()
}

fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    match value.parse::<f64>() {
        Ok(seconds) => {
            Duration::try_from_secs_f64(seconds.min(f64::from(u32::MAX))).ok().filter(|_| seconds.is_finite())
        }
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(now).ok(),
    }
}

/// The start of the text, on one line.
fn excerpt(text: &str) -> String {
    let words = text.split(|it: char| it.is_whitespace() || it.is_control()).filter(|word| !word.is_empty());
    words.flat_map(|word| [" ", word]).skip(1).flat_map(str::chars).take(EXCERPT_CHARS).collect()
}

async fn read_reply(mut response: Response, endpoint: &Endpoint, components: &Components) -> Result<Reply> {
    let (memory, limit) = (&components.quotas.memory, components.limits.body);
    let (mut body, mut permit) = (Vec::new(), memory.empty_permit(endpoint.tenant));
    let cut_off = |error| Code::OutcomeUnknown.with(format!("its body was cut off: {}", cause(&error, endpoint)));
    while let Some(chunk) = response.chunk().await.map_err(cut_off)? {
        if (body.len() + chunk.len()) as u64 > limit.as_u64() {
            return Err(Code::TooLarge.with(format!("its body is over {limit} (limits.body)")));
        }
        permit.grow(chunk.len() as u64, memory.limit())?;
        body.extend_from_slice(&chunk);
    }
    let headers = match response.headers().get("consign-headers") {
        None => serde_json::Map::new(),
        Some(json) => serde_json::from_slice(json.as_bytes())
            .map_err(|_| Error::invalid("Consign-Headers is not a JSON object"))?,
    };
    let draft = Draft {
        content_type: header(&response, "content-type").into(),
        content_encoding: header(&response, "content-encoding").into(),
        headers: headers_from_json(headers)?,
        body: body.into(),
        ..Draft::default()
    };
    Ok((draft, permit))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn retry_after_is_read_as_seconds_or_as_a_date(seconds in 0..1_000_000u64, junk in "-[1-9]|nan|inf|soon|") {
            let (now, wait) = (SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30), Duration::from_secs(seconds));
            prop_assert_eq!(retry_after(&seconds.to_string(), now), Some(wait));
            prop_assert_eq!(retry_after(&httpdate::fmt_http_date(now + wait), now), Some(wait));
            prop_assert_eq!(retry_after(&junk, now), None);
        }

        #[test]
        fn an_excerpt_is_one_short_line(text in "(?s).{0,400}") {
            let excerpt = excerpt(&text);
            prop_assert!(excerpt.chars().count() <= EXCERPT_CHARS && !excerpt.contains(char::is_control));
        }
    }
}
