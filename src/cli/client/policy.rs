//! An option for each key of a queue's policy, such as `--max-deliveries` and `--backoff-max`.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, builder::ValueParser};
use serde_json::Value;

use super::parse_duration;
use crate::{
    message::{duration::show, whole_number::WholeNumber},
    topology::{FieldKind, PolicyField, QueuePolicy},
};

/// The keys that are given, with their values as the API takes them.
pub struct PolicyOptions(pub Vec<(String, Value)>);

fn parse_number(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("write a number, like 1.5")
}

fn option(PolicyField { name, help, kind, .. }: PolicyField) -> Arg {
    let (value_name, parser) = match kind {
        FieldKind::Duration => {
            ("DURATION", ValueParser::new(|text: &str| parse_duration(text).map(|time| Value::from(show(time)))))
        }
        FieldKind::Count => {
            ("N", ValueParser::new(|text: &str| text.parse().map(|WholeNumber(count)| Value::from(count))))
        }
        FieldKind::Number => ("NUMBER", ValueParser::new(|text: &str| parse_number(text).map(Value::from))),
        FieldKind::Text => ("TEXT", ValueParser::new(|text: &str| Ok::<_, &str>(Value::from(text)))),
    };
    let help = help.trim_end_matches('.').replace('`', "");
    Arg::new(&name).long(name.replace(['.', '_'], "-")).value_name(value_name).value_parser(parser).help(help)
}

impl Args for PolicyOptions {
    fn augment_args(command: Command) -> Command {
        command.args(QueuePolicy::fields().into_iter().map(option))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for PolicyOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |PolicyField { name, .. }| matches.get_one::<Value>(&name).cloned().map(|value| (name, value));
        Ok(Self(QueuePolicy::fields().into_iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
