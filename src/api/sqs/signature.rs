//! Checks AWS's signature version 4, by signing the request again.

use std::time::Duration;

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use axum::http::{HeaderMap, Uri, request::Parts};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use subtle::ConstantTimeEq;

use super::{Fault, Kind, Result, TARGET};
use crate::{config::Secret, error::quoted};

const MAX_SKEW: Duration = Duration::from_secs(15 * 60);
const DATE: &str = "x-amz-date";
const MUST_BE_SIGNED: [&str; 3] = ["host", DATE, TARGET];

/// What a request's `Authorization` header says.
#[derive(Debug, PartialEq)]
pub struct Signature {
    /// The name of a token.
    pub access_key: String,
    pub region: String,
    pub service: String,
    signed_headers: String,
    hex: String,
}

fn incomplete(cause: impl Into<String>) -> Fault {
    Kind::IncompleteSignature.with(cause)
}

impl Signature {
    pub fn of(headers: &HeaderMap) -> Result<Self> {
        let missing = || Kind::MissingAuthenticationToken.with("Sign the request with a token's name and secret.");
        let header = headers.get("authorization").ok_or_else(missing)?;
        let form = "The Authorization header must be AWS4-HMAC-SHA256 with Credential, SignedHeaders and Signature.";
        str::from_utf8(header.as_bytes()).ok().and_then(Self::parse).ok_or_else(|| incomplete(form))
    }

    /// It reads from the end, because a token's name may have any character.
    fn parse(header: &str) -> Option<Self> {
        let (rest, hex) = header.rsplit_once("Signature=")?;
        let (rest, signed_headers) = rest.rsplit_once("SignedHeaders=")?;
        let credential = rest.strip_prefix("AWS4-HMAC-SHA256")?.trim_start().strip_prefix("Credential=")?;
        let field = |text: &'_ str| text.trim_end_matches([',', ' ']).to_owned();
        let credential = field(credential);
        let [_terminator, service, region, _date, access_key] = credential.rsplitn(5, '/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let is_name =
            |name: &str| name.len() <= 64 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (is_name(region) && is_name(service)).then(|| Self {
            access_key: access_key.into(),
            region: region.into(),
            service: service.into(),
            signed_headers: field(signed_headers),
            hex: field(hex),
        })
    }

    /// The checks that need no body. Returns when the request was signed.
    pub fn check_head(&self, headers: &HeaderMap, uri: &Uri, secrets: &[Secret], now: Timestamp) -> Result<Timestamp> {
        let names = || self.signed_headers.split(';');
        if let Some(name) = MUST_BE_SIGNED.into_iter().find(|name| !names().any(|it| it == *name)) {
            return Err(incomplete(format!("The header {name} must be among the SignedHeaders.")));
        }
        // A name that is repeated would have its value copied each time.
        if !names().is_sorted_by(|one, next| one < next) || self.signed_headers.contains(char::is_uppercase) {
            return Err(incomplete("SignedHeaders must be in lower case and sorted, with each name once."));
        }
        if let Some(name) = names().find(|name| values(headers, uri, name).next().is_none()) {
            return Err(incomplete(format!("The request does not have the signed header {}.", quoted(name))));
        }
        let date = headers.get(DATE).and_then(|date| DateTime::strptime("%Y%m%dT%H%M%SZ", date.as_bytes()).ok());
        let signed_at = date.and_then(|date| Offset::UTC.to_timestamp(date).ok());
        let signed_at = signed_at.ok_or_else(|| incomplete("X-Amz-Date must be a time like 20260131T235959Z."))?;
        if now.duration_since(signed_at).unsigned_abs() > MAX_SKEW {
            let state = if signed_at < now { "expired" } else { "not yet current" };
            let cause = format!("Signature {state}: {signed_at} is over 15 minutes from the gateway's time, {now:.0}.");
            return Err(Kind::SignatureDoesNotMatch.with(cause));
        }
        if secrets.is_empty() {
            return Err(Kind::InvalidClientTokenId.with(format!(
                "The access key id {} is not the name of a token that can sign. That takes `secrets` or `secret_files`, \
                 and not `secret_sha256`.",
                quoted(&self.access_key)
            )));
        }
        Ok(signed_at)
    }

    /// Returns the secret that the request was signed with.
    pub fn verify<'a>(
        &self,
        parts: &Parts,
        body: &[u8],
        signed_at: Timestamp,
        secrets: &'a [Secret],
    ) -> Result<&'a Secret> {
        let matches = |secret: &&Secret| {
            self.sign(parts, body, signed_at, secret)
                .is_some_and(|hex| hex.as_bytes().ct_eq(self.hex.as_bytes()).into())
        };
        secrets.iter().find(matches).ok_or_else(|| {
            Kind::SignatureDoesNotMatch.with(
                "The signature does not match. Check the secret key, and that no proxy changes the host, the path or the body.",
            )
        })
    }

    fn sign(&self, parts: &Parts, body: &[u8], signed_at: Timestamp, secret: &Secret) -> Option<String> {
        let values = |name| values(&parts.headers, &parts.uri, name).map(move |value| (name, value));
        let signed = self.signed_headers.split(';').flat_map(values);
        let identity = Credentials::new(&self.access_key, &secret.0, None, None, "token").into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("sqs")
            .time(signed_at.try_into().ok()?);
        let params = params.settings(signing_settings()).build().ok()?.into();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let request = SignableRequest::new("POST", path, signed, SignableBody::Bytes(body)).ok()?;
        Some(sign(request, &params).ok()?.into_parts().1)
    }
}

fn values<'a>(headers: &'a HeaderMap, uri: &'a Uri, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    // HTTP/2 has the host in the URI.
    let host = uri.authority().filter(|_| name == "host" && !headers.contains_key(name));
    let values = headers.get_all(name).into_iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok());
    values.chain(host.map(|host| host.as_str()))
}

fn signing_settings() -> SigningSettings {
    static SETTINGS: std::sync::LazyLock<SigningSettings> = std::sync::LazyLock::new(|| {
        let mut settings = SigningSettings::default();
        // The client has said which headers it signed.
        settings.excluded_headers = None;
        settings
    });
    SETTINGS.clone()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_of_a_token_is_read_and_no_header_panics(name in "[^ ].{0,20}", comma in ", ?", junk in ".{0,80}") {
            let header = format!("AWS4-HMAC-SHA256 Credential={name}/20260101/eu-1/sqs/aws4_request{comma}SignedHeaders=a;b{comma}Signature=0f");
            let expected = Signature { access_key: name, region: "eu-1".into(), service: "sqs".into(), signed_headers: "a;b".into(), hex: "0f".into() };
            prop_assert_eq!(Signature::parse(&header), Some(expected));
            prop_assert_eq!(Signature::parse(&format!("AWS4-HMAC-SHA256 Credential={junk}")), None);
        }
    }
}
