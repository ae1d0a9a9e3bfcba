//! Reads the TOML file and lays the environment over it. No error quotes a line or a URL: they may hold passwords.

use std::{
    collections::BTreeMap,
    env, fs,
    net::{SocketAddr, ToSocketAddrs},
    path::Path,
};

use serde::{Deserialize, Deserializer, de::Error as _};
use toml::{Table, Value};

use super::{Config, Secret, Url};
use crate::setting::ConfigError;

const ENV_PREFIX: &str = "CONSIGN__";

impl Config {
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let read = |path: &Path| {
            fs::read_to_string(path).map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))
        };
        let variables = env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        Self::parse(&file.map(read).transpose()?.unwrap_or_default(), variables.collect())
    }

    fn parse(text: &str, mut variables: Vec<(String, String)>) -> Result<Self, ConfigError> {
        let mut root = Value::Table(text.parse::<Table>().map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            ConfigError(format!("line {} of the config file: {}", before.matches('\n').count() + 1, error.message()))
        })?);

        variables.retain(|(name, _)| name.starts_with(ENV_PREFIX));
        variables.sort();
        let mut sources = Vec::new();
        for (name, value) in &variables {
            let path = name[ENV_PREFIX.len()..].to_lowercase();
            let slot = path.split("__").try_fold(&mut root, child);
            let slot = slot.ok_or_else(|| ConfigError(format!("{name} names no setting")))?;
            // A login such as 0123 or true is text, although TOML would read it otherwise.
            let is_login = path.ends_with("__password") || path.ends_with("__username");
            let parsed = value.trim().parse().ok().filter(|parsed: &Value| parsed.is_str() || !is_login);
            *slot = parsed.unwrap_or_else(|| Value::String(value.trim().into()));
            sources.push((path.replace("__", "."), name));
        }

        let config: Self = serde_path_to_error::deserialize(root).map_err(|error| {
            let key = error.path().to_string();
            let dotted = key.replace('[', ".").replace(']', "");
            let source = sources.iter().find(|(path, _)| path.starts_with(&dotted) || dotted.starts_with(path));
            let source = source.map(|(_, name)| format!(" (from {name})")).unwrap_or_default();
            ConfigError(format!("{key}{source}: {}", without_secrets(&key, error.inner().message())))
        })?;
        config.check()?;
        Ok(config)
    }
}

/// The entry `key` of a table or array, made if it is missing. An array grows only by its next index.
fn child<'a>(parent: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let empty = Value::Table(Table::new());
    if *parent == empty && key == "0" {
        *parent = Value::Array(Vec::new());
    }
    match parent {
        Value::Table(table) => {
            // Variable names have no case, but a broker's name in the file may.
            let known = table.keys().find(|known| known.eq_ignore_ascii_case(key)).cloned();
            Some(table.entry(known.unwrap_or_else(|| key.into())).or_insert(empty))
        }
        Value::Array(items) => {
            let index: usize = key.parse().ok()?;
            if index == items.len() {
                items.push(empty);
            }
            items.get_mut(index)
        }
        _ => None,
    }
}

/// Redacts URLs and secrets from an error, because serde quotes the value that it could not use.
fn without_secrets(key: &str, message: &str) -> String {
    let secret = ["tokens", "cluster", "endpoints"].iter().any(|table| key.starts_with(table));
    let hidden = |(index, part): (usize, &str)| part.contains("://") || (index % 2 == 1 && secret);
    let parts: Vec<&str> = message.split('"').enumerate().map(|part| if hidden(part) { "…" } else { part.1 }).collect();
    parts.join("\"")
}

/// A list of strings, or one by itself.
pub fn one_or_many<'de, D: Deserializer<'de>, T: From<String>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let items = match Value::deserialize(deserializer)? {
        Value::Array(items) => items,
        one => vec![one],
    };
    let texts: Option<_> = items.iter().map(|item| Some(item.as_str()?.to_owned().into())).collect();
    texts.ok_or_else(|| D::Error::custom("expected a list of strings, each in quotes"))
}

/// A list of URLs, or one string of them with commas between, as an environment variable would give.
pub fn urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Url>, D::Error> {
    let url = |text: &str| Url(text.trim().into());
    let urls = match Value::deserialize(deserializer)? {
        Value::String(text) => Some(text.split(',').map(url).collect()),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(url)).collect(),
        _ => None,
    };
    urls.ok_or_else(|| D::Error::custom("expected a list of URLs"))
}

/// Reads a password. serde's own error for a wrong type would quote the value.
pub fn password<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Secret>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(Some(Secret(text))),
        _ => Err(D::Error::custom("expected text in quotes")),
    }
}

/// Reads a table of texts. serde's own error for a wrong type would quote the value.
pub fn secret_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Secret>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let entry = |(name, value): (&String, &Value)| Some((name.clone(), Secret(value.as_str()?.into())));
    let table = value.as_table().and_then(|table| table.iter().map(entry).collect());
    table.ok_or_else(|| D::Error::custom("expected a table of names, each with a text in quotes"))
}

pub fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let resolved = value.as_str().and_then(|text| text.trim().to_socket_addrs().ok()?.min());
    resolved.ok_or_else(|| D::Error::custom("expected an address and a port, such as \"127.0.0.1:8470\""))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    const EXAMPLE: &str = include_str!("../../config/consign.toml");

    fn parse(text: &str, variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
        Config::parse(text, variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn the_example_states_the_real_defaults() {
        let example = parse(EXAMPLE, &[]).unwrap();
        assert_eq!(Config { queues: vec![], exchanges: vec![], bindings: vec![], ..example }, Config::default());
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        assert_eq!(parse(&format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")), &[]), parse(EXAMPLE, &[]));
    }

    #[test]
    fn the_environment_reaches_any_key() {
        let from_file = parse(
            r#"
            listen = "127.0.0.1:1"
            log.format = "json"
            publish = { max_attempts = 3, backoff.initial = "5s" }
            brokers.EU.urls = ["amqp://a", "amqp://b"]
            queues = [{ name = "q", broker = "EU", visibility = "1m" }, { name = "r", broker = "EU" }]
            "#,
            &[],
        );
        let from_environment = parse(
            "listen = '127.0.0.1:2'\n[brokers.EU]",
            &[
                ("CONSIGN_PORT", "tcp://injected"),
                ("CONSIGN__LISTEN", "127.0.0.1:1"),
                ("CONSIGN__LOG__FORMAT", "JSON"),
                ("CONSIGN__PUBLISH__MAX_ATTEMPTS", "3"),
                ("CONSIGN__PUBLISH__BACKOFF__INITIAL", "5s"),
                ("CONSIGN__BROKERS__EU__URLS", "amqp://a, amqp://b"),
                ("CONSIGN__QUEUES", "[{ name = 'q', broker = 'EU' }]"),
                ("CONSIGN__QUEUES__0__VISIBILITY", "1m"),
                ("CONSIGN__QUEUES__1__NAME", "r"),
                ("CONSIGN__QUEUES__1__BROKER", "EU"),
            ],
        );
        assert_eq!(from_file.as_ref().unwrap().publish.backoff.after(1), Duration::from_secs(5));
        assert_eq!(from_environment, from_file);
    }

    #[test]
    fn a_mistake_is_named_and_no_password_is_shown() {
        for (text, expected) in [
            ("[journal]\nmax_sise = '1GiB'", "max_sise"),
            ("[[queues]]\nname = 'q'\nvisibility = 30", "queues[0].visibility: \"30\" has no unit"),
            ("[[queues]]\nname = 'q'\nbroker = 'eu'", "no [brokers.eu]"),
            ("[[queues]]\nname = 'q'\n[[queues]]\nname = 'q'", "listed twice"),
            ("[[queues]]\nname = 'consign.due'", "gateway's own"),
            ("[[queues]]\nname = 'q'\narguments = { x-queue-type = 'classic' }", "use type"),
            ("[[queues]]\nname = 'q'\ndeclare = false\nmax_length = 1", "declare = false"),
            ("listen = '0.0.0.0:8470'", "allow_anonymous"),
            ("tokens = 'hunter2'", "tokens"),
            ("tokens = [{ name = 'a', secrets = [['hunter2']] }]", "tokens[0].secrets"),
            ("tokens = [{ name = 'a' }, { name = 'a' }]", "listed twice"),
            ("tokens = [{ name = 'a', grants = [{ allow = ['publish'] }] }]", "grants[0]: give a queue or an exchange"),
            ("tokens = [{ name = 'a', grants = [{ queue = 'q', allow = ['read'] }] }]", "expected publish"),
            ("tokens = [{ name = 'a', share = 50 }]", "share"),
            ("alerts.webhook = 'ftp://h/hunter2'", "alerts.webhook"),
            ("cloudevents.header_prefix = 'amqp'", "`cloudEvents_`"),
            ("endpoints = [{ name = 'a', url = 'ftp://h/hunter2' }]", "endpoints[0]: url"),
            ("endpoints = [{ name = 'a', url = 'http://h', headers = 'hunter2' }]", "endpoints[0].headers"),
            ("endpoints = [{ name = 'a', url = 'http://h', timeout = '1h' }]", "10m"),
            ("queues = [{ name = 'q', push.endpoint = 'a' }]", "no [[endpoints]] entry"),
            ("tokens = [{ name = 'a', grants = [{ queue = 'q', allow = ['push'] }] }]", "push applies to an endpoint"),
            ("schedules = [{ name = 's', cron = '0 0 30 2 *', message = { queue = 'q', body = '' } }]", "never occurs"),
            (
                "schedules = [{ name = 's', cron = '@daily', message = { queue = 'q' } }]",
                "schedules[0]: message: give body",
            ),
            ("listen = 8470", "an address and a port"),
            ("publish.backoff.multiplier = nan", "multiplier"),
            ("\n[brokers.default]\nurls = [\"amqp://u:hunter2@h]", "line 3"),
            ("brokers.default.password = ['hunter2']", "brokers.default.password"),
            ("brokers.default = { password = 'hunter2', password_file = 'f' }", "not both"),
            ("brokers.default.management_url = 'http://u:12/hunter2@h'", "percent-encoded"),
            ("brokers.default.max_connections = 3", "between 4 and"),
            ("brokers.default = 'amqp://u:hunter2@h'", "brokers.default"),
        ] {
            let error = parse(text, &[]).unwrap_err().0;
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
        }
        let error = parse("", &[("CONSIGN__JOURNAL__FOLDER", "x")]).unwrap_err().0;
        assert!(error.contains("CONSIGN__JOURNAL__FOLDER"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_unknown_variable_is_always_an_error(
            path in "((JOURNAL|QUEUES|LISTEN|LIMITS|0|7|)__){0,3}NOPE",
            value in ".{0,10}",
        ) {
            let name = format!("{ENV_PREFIX}{path}");
            prop_assert!(parse(EXAMPLE, &[(&name, &value)]).is_err());
        }
    }
}
