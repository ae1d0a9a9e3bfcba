//! What an AWS SDK's headers say of the call that a request is a try of.

use axum::http::HeaderMap;

#[derive(Debug, PartialEq)]
pub struct Try<'a> {
    /// The same in each try of one call.
    pub invocation: &'a str,
    pub is_retry: bool,
}

impl<'a> Try<'a> {
    pub fn of(headers: &'a HeaderMap) -> Option<Self> {
        let text = |names: &[&str]| names.iter().find_map(|name| headers.get(*name)?.to_str().ok());
        let number = |text: &str| text.trim().parse::<u32>().ok();
        // As in "attempt=2; max=3".
        let attempt = text(&["amz-sdk-request"])
            .and_then(|fields| number(fields.split(';').find_map(|field| field.trim().strip_prefix("attempt="))?));
        // Older SDKs count the retries, as in "1/25/490".
        let retries = text(&["amz-sdk-retry", "aws-sdk-retry"]).and_then(|fields| number(fields.split('/').next()?));
        let invocation = text(&["amz-sdk-invocation-id", "aws-sdk-invocation-id"]).filter(|id| !id.is_empty())?;
        Some(Self { invocation, is_retry: attempt > Some(1) || retries > Some(0) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sdks_retry_is_told_from_a_first_try() {
        for (name, value, is_retry) in [
            ("amz-sdk-request", "attempt=1", false),
            ("amz-sdk-request", "ttl=20270101T000000Z; attempt=2; max=5", true),
            ("amz-sdk-request", "attempt=10;max=11", true),
            ("amz-sdk-request", "attempt=soon", false),
            ("amz-sdk-retry", "0/0/500", false),
            ("aws-sdk-retry", "1/25", true),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.parse().unwrap());
            assert_eq!(Try::of(&headers), None);
            headers.insert("amz-sdk-invocation-id", "call".parse().unwrap());
            assert_eq!(Try::of(&headers), Some(Try { invocation: "call", is_retry }), "{value}");
        }
    }
}
