//! RabbitMQ's `definitions.json`: the export of a whole broker, or of one vhost.
//!
//! Users, parameters and the like hold secrets. They are never read as typed values, so no error can quote one.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{cli::terminal::counted, json::explain};

/// The sections whose entries have a `name` that is no secret.
const NAMED_SECTIONS: [&str; 4] = ["users", "policies", "parameters", "global_parameters"];
const NAMES_SHOWN: usize = 10;

#[derive(Deserialize)]
pub struct Definitions {
    pub queues: Option<Vec<DefinedQueue>>,
    pub exchanges: Option<Vec<DefinedExchange>>,
    pub bindings: Option<Vec<DefinedBinding>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
pub struct DefinedQueue {
    pub name: String,
    vhost: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub durable: Option<bool>,
    pub auto_delete: Option<bool>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct DefinedExchange {
    pub name: String,
    vhost: Option<String>,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: Option<bool>,
    pub auto_delete: Option<bool>,
    pub internal: Option<bool>,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct DefinedBinding {
    pub source: String,
    vhost: Option<String>,
    pub destination: String,
    pub destination_type: String,
    #[serde(default)]
    pub routing_key: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

/// What the definitions have of one vhost.
pub struct Chosen {
    pub queues: Vec<DefinedQueue>,
    pub exchanges: Vec<DefinedExchange>,
    pub bindings: Vec<DefinedBinding>,
    /// A line for each other kind of thing that they have.
    pub left_out: Vec<String>,
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = if names.len() > NAMES_SHOWN { ", …" } else { "" };
    names.take(NAMES_SHOWN).map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ") + more
}

impl Definitions {
    pub fn parse(text: &str) -> Result<Self, String> {
        let json: Value = serde_json::from_str(text).map_err(|error| format!("it is not valid JSON: {error}"))?;
        let definitions: Self =
            serde_path_to_error::deserialize(json).map_err(|error| explain("RabbitMQ's definitions", &error).detail)?;
        if definitions.queues.is_none() && definitions.exchanges.is_none() && definitions.bindings.is_none() {
            return Err(
                "it is JSON, but has none of the queues, exchanges and bindings of RabbitMQ's definitions".into()
            );
        }
        Ok(definitions)
    }

    /// The export of one vhost names none, and is taken whole.
    pub fn choose(self, asked: Option<&str>, gateways: &str) -> Result<Chosen, String> {
        let vhost = asked.unwrap_or(gateways);
        let mut queues = self.queues.unwrap_or_default();
        let mut exchanges = self.exchanges.unwrap_or_default();
        let mut bindings = self.bindings.unwrap_or_default();
        let entries = |section: &str| self.others.get(section).and_then(Value::as_array).into_iter().flatten();
        let used = queues.iter().map(|it| &it.vhost).chain(exchanges.iter().map(|it| &it.vhost));
        let mut vhosts: BTreeSet<String> = used.chain(bindings.iter().map(|it| &it.vhost)).flatten().cloned().collect();
        vhosts.extend(entries("vhosts").filter_map(|it| it["name"].as_str()).map(String::from));
        if !vhosts.remove(vhost) && !vhosts.is_empty() {
            let others = listed(vhosts.iter().map(String::as_str));
            return Err(format!("the definitions have no vhost {vhost:?}; choose one of {others} with --vhost"));
        }
        let is_chosen = |own: &Option<String>| own.as_ref().is_none_or(|own| own == vhost);
        queues.retain(|it| is_chosen(&it.vhost));
        exchanges.retain(|it| is_chosen(&it.vhost));
        bindings.retain(|it| is_chosen(&it.vhost));

        let mut left_out = Vec::new();
        if !vhosts.is_empty() {
            let names = listed(vhosts.iter().map(String::as_str));
            left_out.push(format!("{}: {names}", counted(vhosts.len() as u64, "other vhost")));
        }
        for section in self.others.keys().filter(|section| *section != "vhosts") {
            let names: Vec<&str> = entries(section).filter_map(|it| it["name"].as_str()).collect();
            match entries(section).count() {
                0 => {}
                count if NAMED_SECTIONS.contains(&section.as_str()) => {
                    left_out.push(format!("{section} ({count}): {}", listed(names.into_iter())));
                }
                count => left_out.push(format!("{section} ({count})")),
            }
        }
        Ok(Chosen { queues, exchanges, bindings, left_out })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = include_str!("../../../../tests/fixtures/definitions-4.2.json");

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_damage_to_a_file_brings_out_a_password_hash(at in 0..SAMPLE.len(), cut in 0..40usize, text in r#"[\[\]{}",:0 ]{0,3}"#) {
            let json: Value = serde_json::from_str(SAMPLE).unwrap();
            let damaged = format!("{}{text}{}", &SAMPLE[..at], &SAMPLE[SAMPLE.len().min(at + cut)..]);
            let said = match Definitions::parse(&damaged).and_then(|it| it.choose(None, "/")) {
                Ok(chosen) => chosen.left_out.concat(),
                Err(why) => why,
            };
            for user in json["users"].as_array().unwrap() {
                prop_assert!(!said.contains(user["password_hash"].as_str().unwrap()), "{said}");
            }
        }
    }
}
