//! Holds the peer format to frames that were recorded between two replicas of commit 53970b0. The fixture never
//! changes.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use rmpv::Value;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_with::{base64::Base64, serde_as};

use super::Call;
use crate::{
    consume::SettleResult,
    error::{Code, Error, Result},
    journal::State,
    message,
    peer::{
        ChannelBinding, FoundFrame, PageFrame, Secret, StatusFrame,
        wire::{self, CallCredentials, HELLO_PATH, Hello, HelloReply, Lane, Signed},
    },
    publish::PublishOutcome,
};

const RECORDING: &str = include_str!("../../../tests/fixtures/peer-frames-53970b0.jsonl");
const SECRET: &str = "the-secret-of-the-recorded-cluster";

/// One request and its response.
#[serde_as]
#[derive(Deserialize)]
struct Recorded {
    name: String,
    path: String,
    header: String,
    #[serde_as(as = "Base64")]
    call: Vec<u8>,
    status: u16,
    #[serde_as(as = "Base64")]
    answer: Vec<u8>,
}

/// Reads a frame as this release does, and writes it again.
type Rewrite = fn(&[u8]) -> Option<Vec<u8>>;

fn rewrite<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<Vec<u8>> {
    wire::decode::<T>(bytes).map(|frame| wire::encode(&frame))
}

/// Without `RetryAll`, a call that no longer exists. Its answer could not say how far a replica got before it failed.
fn recording() -> impl Iterator<Item = Recorded> {
    let all = RECORDING.lines().map(|line| serde_json::from_str::<Recorded>(line).unwrap());
    all.filter(|recorded| recorded.call.is_empty() || tree(&recorded.call)["RetryAll"].is_nil())
}

fn recorded(name: &str) -> Recorded {
    recording().find(|it| it.name == name).unwrap()
}

fn answer_to(call: &Call) -> Rewrite {
    match call {
        Call::Publish { .. } => rewrite::<Result<Vec<PublishOutcome>>>,
        Call::Holds { .. } => rewrite::<Result<Vec<bool>>>,
        Call::Settle { .. } => rewrite::<Result<Vec<SettleResult>>>,
        Call::Find { .. } => rewrite::<Result<FoundFrame>>,
        Call::Retry { .. } | Call::Cancel { .. } => rewrite::<Result<StatusFrame>>,
        Call::List { .. } => rewrite::<Result<PageFrame>>,
        Call::Emptied { .. } => rewrite::<Result<usize>>,
        Call::Leased { .. } => rewrite::<Result<BTreeMap<String, usize>>>,
        _ => panic!("the first release has no such call"),
    }
}

impl Recorded {
    fn header(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(&self.header).unwrap()
    }

    fn frames(&self) -> Vec<(Vec<u8>, Rewrite)> {
        if self.path == HELLO_PATH {
            return vec![(self.header(), rewrite::<Hello>), (self.answer.clone(), rewrite::<HelloReply>)];
        }
        assert!([Lane::Control, Lane::Publish].map(Lane::path).contains(&self.path.as_str()));
        let call = wire::decode(&self.call).unwrap_or_else(|| panic!("the call {:?} cannot be read", self.name));
        let mut frames: Vec<(_, Rewrite)> =
            vec![(self.header(), rewrite::<CallCredentials>), (self.call.clone(), rewrite::<Call>)];
        frames.extend((self.status == 200).then(|| (self.answer.clone(), answer_to(&call))));
        frames
    }
}

fn tree(mut bytes: &[u8]) -> Value {
    rmpv::decode::read_value(&mut bytes).unwrap()
}

/// The frame, after `change` has had the fields of each of its structs.
fn with_structs(bytes: &[u8], change: &impl Fn(&mut Vec<(Value, Value)>)) -> Vec<u8> {
    fn visit(value: &mut Value, change: &impl Fn(&mut Vec<(Value, Value)>)) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, change)),
            Value::Map(fields) => {
                // A message's headers are data.
                let own = fields.iter_mut().filter(|(name, _)| name.as_str() != Some("headers"));
                own.for_each(|(_, value)| visit(value, change));
                // Nor is an enum's variant a struct, or a duration, or the counts of leases by queue.
                let first = fields[0].0.as_str().unwrap();
                if !first.starts_with(char::is_uppercase) && !["secs", "orders"].contains(&first) {
                    change(fields);
                }
            }
            _ => {}
        }
    }
    let (mut frame, mut changed) = (tree(bytes), Vec::new());
    visit(&mut frame, change);
    rmpv::encode::write_value(&mut changed, &frame).unwrap();
    changed
}

/// Writing the same frames is what lets the old release read this one.
#[test]
fn the_frames_of_the_first_release_are_read_and_written_unchanged() {
    for recorded in recording() {
        for (frame, rewrite) in recorded.frames() {
            assert_eq!(rewrite(&frame).map(|it| tree(&it)), Some(tree(&frame)), "{}", recorded.name);
        }
    }
    let refusal: Error = serde_json::from_slice(&recorded("a token that the peer lacks").answer).unwrap();
    assert_eq!(refusal.code, Code::Unauthenticated);
}

/// The recording lacks some states. The match has no wildcard, so a new state needs a decision about older replicas.
#[test]
fn every_state_has_the_name_that_the_first_release_gave_it() {
    for state in (0..256).filter_map(|number: i32| State::try_from(number).ok()) {
        let name = match state {
            State::Pending => "pending",
            State::Parked => "parked",
            State::Confirmed => "confirmed",
            State::Overdue => "overdue",
            State::Consumed => "consumed",
            State::Dead => "dead",
            State::Cancelled => "cancelled",
            State::Expired => "expired",
            // A frame has `confirmed` for the first, and no replica is sent the second.
            State::Scheduled | State::Leased => continue,
        };
        assert_eq!(tree(&wire::encode(&state)), name.into());
    }
}

/// The recording lacks bytes and times. The match has no wildcard, for the same reason as that of the states.
#[test]
fn every_type_of_header_has_the_form_that_the_first_release_gave_it() {
    use message::Value::*;
    let tagged = |name: &str, content: Value| Value::Map(vec![(name.into(), content)]);
    let (bytes, time) = (Bytes(vec![0xff].into()), Time(jiff::Timestamp::UNIX_EPOCH));
    let (list, table) = (List(vec![Null]), Table([("k".into(), Null)].into()));
    for header in [Null, Bool(true), Int(-7), Float(0.5), Text("a".into()), bytes, time, list, table] {
        let expected = match header {
            Null => "null".into(),
            Bool(_) => tagged("bool", true.into()),
            Int(_) => tagged("int", (-7).into()),
            Float(_) => tagged("float", 0.5.into()),
            Text(_) => tagged("text", "a".into()),
            Bytes(_) => tagged("bytes", "/w==".into()),
            Time(_) => tagged("time", "1970-01-01T00:00:00Z".into()),
            List(_) => tagged("list", Value::Array(vec!["null".into()])),
            Table(_) => tagged("table", tagged("k", "null".into())),
        };
        let frame = wire::encode(&header);
        assert_eq!(tree(&frame), expected);
        assert_eq!(wire::decode(&frame), Some(header));
    }
}

#[test]
fn a_field_from_a_later_release_is_ignored_in_every_struct() {
    let later = Value::Map(vec![("times".into(), Value::Array(vec![1.into()]))]);
    for recorded in recording() {
        for (frame, rewrite) in recorded.frames() {
            let grown = with_structs(&frame, &|fields| fields.insert(0, ("later".into(), later.clone())));
            assert_eq!(rewrite(&grown).map(|it| tree(&it)), Some(tree(&frame)), "{}", recorded.name);
        }
    }
}

#[test]
fn a_code_from_a_later_release_costs_only_its_own_item() {
    let answer = recorded("publish").answer;
    for (code, newer_code, expected) in [
        ("overloaded", Some("queue-paused"), Code::Overloaded),
        ("overloaded", Some("journal-full"), Code::JournalFull),
        ("queue-paused", None, Code::OutcomeUnknown),
    ] {
        let changed = with_structs(&answer, &|fields| {
            if fields[0].0.as_str() == Some("code") {
                fields[0].1 = code.into();
                fields.extend(newer_code.map(|it| ("newer_code".into(), it.into())));
            }
        });
        let outcomes = wire::decode::<Result<Vec<PublishOutcome>>>(&changed).unwrap().unwrap();
        assert_eq!((outcomes[0].state(), &outcomes[0].error), ("confirmed", &None));
        let error = outcomes[2].error.as_ref().unwrap();
        assert_eq!(error.code, expected);
        assert!(error.detail.contains("queue \"missing\""), "{error}");
    }
}

#[test]
fn the_signatures_of_the_first_release_are_accepted() {
    let (recorded_hello, binding) = (recorded("hello"), ChannelBinding::default());
    let hello: Hello = wire::decode(&recorded_hello.header()).unwrap();
    let reply: HelloReply = wire::decode(&recorded_hello.answer).unwrap();
    let pass: CallCredentials = wire::decode(&recorded("ack").header()).unwrap();
    let secret = Secret::new(SECRET);
    assert!(secret.verify(&Signed::Hello(&binding, hello.nonce), &hello.proof));
    assert!(secret.verify(&Signed::Greeting(&binding, hello.nonce, &reply.node, reply.boot), &reply.proof));
    assert!(secret.verify(&Signed::Pass(&binding, reply.boot), &pass.proof));
}
