//! Where a queue's messages are pushed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::setting::{ConfigError, require};

const MAX_NAME_BYTES: usize = 100;
const MAX_PATH_BYTES: usize = 255;

/// The endpoint that a queue's messages are posted to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Push {
    /// Its name in the config's `[[endpoints]]`.
    pub endpoint: String,
    /// What is added to the endpoint's URL. It may be empty.
    pub path: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with endpoint, and perhaps path")]
#[schemars(inline)]
pub struct PushOverrides {
    /// Its name in the config's `[[endpoints]]`.
    #[schemars(length(max = 100))]
    pub endpoint: Option<String>,
    /// What is added to the endpoint's URL, such as `invoices/paid`.
    #[schemars(length(max = 255))]
    pub path: Option<String>,
}

impl Push {
    /// The path's segments. The last is empty if the path ends with a slash.
    pub fn segments(&self) -> impl Iterator<Item = &str> {
        let path = self.path.strip_prefix('/').unwrap_or(&self.path);
        path.split('/').filter(move |_| !path.is_empty())
    }

    pub fn check_endpoint_name(name: &str) -> Result<(), ConfigError> {
        require(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_unreserved),
            "an endpoint's name has 1 to 100 letters, digits, and - . _ ~; its URL is set in the config's [[endpoints]]",
        )
    }

    /// Servers differ in what they decode and resolve, so a path has nothing that any of them would.
    fn check_path(&self) -> Result<(), ConfigError> {
        require(self.path.len() <= MAX_PATH_BYTES, "it has at most 255 bytes")?;
        require(
            self.segments().flat_map(str::bytes).all(is_unreserved),
            "it may have only letters, digits, and - . _ ~ /",
        )?;
        let is_dots = |segment: &str| !segment.is_empty() && segment.bytes().all(|byte| byte == b'.');
        require(
            !self.path.contains("//") && !self.segments().any(is_dots),
            "it must stay below the endpoint's URL, with no // and no . or .. segment",
        )
    }
}

impl PushOverrides {
    /// `None` if no endpoint is set.
    pub fn in_force(&self) -> Option<Push> {
        let trimmed = |text: &String| text.trim().to_owned();
        Some(Push {
            endpoint: self.endpoint.as_ref().map(trimmed)?,
            path: self.path.as_ref().map(trimmed).unwrap_or_default(),
        })
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        let Some(push) = self.in_force() else {
            return require(self.path.is_none(), "push.path needs push.endpoint; to stop pushing, reset push");
        };
        Push::check_endpoint_name(&push.endpoint).map_err(|error| ConfigError(format!("push.endpoint: {error}")))?;
        push.check_path().map_err(|error| ConfigError(format!("push.path: {error}")))
    }
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}
