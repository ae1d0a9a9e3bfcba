//! Looking at, checking, exporting and importing the journal of a gateway that is stopped, and the format of an export.

pub(super) mod format;
mod import;
mod salvage;

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use jiff::Timestamp;
use serde::Serialize;

pub use format::{header_line, message_line, trailer_line};
pub use import::{Lines, import, parse_lines};

use self::salvage::SalvageReader;
use super::{
    Exported, State, Status, Totals,
    disk::{Source, Tree},
    folder::Folder,
    record::decode_status,
    store::{read_content, read_totals, timer_keys},
};
use crate::config;

/// More faults than this are counted but not described.
const MAX_FAULTS: usize = 1000;
/// More combinations of broker, destination and state than this are summed up under `*`.
const MAX_GROUPS: usize = 10_000;

/// What reading a whole journal found.
#[derive(Default, Serialize)]
pub struct Inspection {
    pub messages: u64,
    pub keys: u64,
    pub groups: Vec<Group>,
    pub fault_count: u64,
    pub faults: Vec<String>,
}

#[derive(Serialize)]
pub struct Group {
    pub broker: String,
    pub destination: String,
    pub state: State,
    pub messages: u64,
    /// The total size of the bodies that the journal holds.
    pub bytes: u64,
    pub oldest: Timestamp,
}

/// Called with the number of messages read so far, and the total if it is known.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64, Option<u64>);

impl Inspection {
    fn fault(&mut self, fault: String) {
        self.fault_count += 1;
        if self.faults.len() < MAX_FAULTS {
            self.faults.push(fault);
        }
    }
}

/// Reads each message's status.
pub fn inspect(settings: &config::Journal, on_progress: OnProgress) -> io::Result<Inspection> {
    Reader::open(settings)?.walk(on_progress, |_, _| Ok(Ok(())))
}

/// Reads everything, and checks it against the keys, timers and totals.
pub fn verify(settings: &config::Journal, on_progress: OnProgress) -> io::Result<Inspection> {
    Reader::open(settings)?.walk(on_progress, |disk, status| Ok(check(disk, status)))
}

/// Writes every message that can be read whole.
pub fn export(settings: &config::Journal, mut out: impl Write, on_progress: OnProgress) -> io::Result<Inspection> {
    let reader = Reader::open(settings)?;
    out.write_all(header_line(&reader.totals.clone().unwrap_or_default()).as_bytes())?;
    let inspection = reader.walk(on_progress, |disk, status| {
        match status.is_held().then(|| read_content(disk, status, true)).transpose() {
            Ok(content) => out.write_all(message_line(Exported { status: status.clone(), content }).as_bytes()).map(Ok),
            Err(error) => Ok(Err(error)),
        }
    })?;
    out.write_all(trailer_line(inspection.messages, inspection.fault_count).as_bytes())?;
    out.flush()?;
    Ok(inspection)
}

fn check(disk: &mut SalvageReader, status: &Status) -> io::Result<()> {
    if status.is_held() {
        read_content(disk, status, true)?.into_message(&status.metadata)?;
    }
    if let Some(key) = status.key()
        && disk.get(Tree::Keys, &status.id.to_bytes())?.as_deref() != Some(&key)
    {
        return Err(io::Error::other("its idempotency key is not in the index"));
    }
    for key in timer_keys(status).into_iter().flatten() {
        disk.get(Tree::Timers, &key)?.ok_or_else(|| io::Error::other("its timer is missing"))?;
    }
    Ok(())
}

struct Reader {
    disk: SalvageReader,
    totals: Option<Totals>,
    inspection: Inspection,
    folder: Folder,
}

impl Reader {
    fn open(settings: &config::Journal) -> io::Result<Self> {
        let folder = Folder::existing(&settings.dir)?;
        let (mut disk, mut inspection) =
            (SalvageReader::open(folder.database(), settings.stall_after)?, Inspection::default());
        if folder.version > 1 {
            disk.replay_packs().into_iter().for_each(|fault| inspection.fault(fault));
        }
        let totals =
            read_totals(&mut disk).inspect_err(|error| inspection.fault(format!("the totals cannot be read: {error}")));
        if let Ok(totals) = &totals
            && let Err(error) = folder.check_flushes(totals.as_ref().map_or(0, |it| it.flushes))
        {
            inspection.fault(error.to_string());
        }
        Ok(Self { disk, totals: totals.ok().flatten(), inspection, folder })
    }

    /// An inner error from `visit` is a fault of that message; an outer one ends the walk.
    fn walk(
        self,
        on_progress: OnProgress,
        mut visit: impl FnMut(&mut SalvageReader, &Status) -> io::Result<io::Result<()>>,
    ) -> io::Result<Inspection> {
        let Self { mut disk, totals, mut inspection, folder } = self;
        let (mut seen, mut groups) = (Totals::default(), BTreeMap::new());
        let total = totals.as_ref().map(Totals::records);
        for tree in Tree::STATUS_TREES.into_iter().filter(|tree| tree.since_version() <= folder.version) {
            let gaps = disk.each(tree, &mut |disk, key, value| {
                let status = match decode_status(key, value) {
                    Ok(status) => status,
                    Err(error) => {
                        inspection.fault(format!("a record in {} cannot be read: {error}", tree.name()));
                        return Ok(());
                    }
                };
                seen.count(&status, 1);
                // It is a copy of what another journal has.
                if status.is_remote() {
                    return Ok(());
                }
                match visit(disk, &status)? {
                    Ok(()) => {
                        inspection.messages += 1;
                        group(&mut groups, &status);
                    }
                    Err(error) => inspection.fault(format!("message {} ({}): {error}", status.id, status.state())),
                }
                on_progress(inspection.messages, total);
                Ok(())
            })?;
            gaps.into_iter().for_each(|gap| inspection.fault(gap));
        }
        seen.prune();
        if let Some(totals) = totals {
            let expected = Totals {
                last_id: Vec::new(),
                flushes: 0,
                origins: Vec::new(),
                running_at: None,
                returned_at: None,
                ..totals
            };
            if seen != expected {
                let held = |totals: &Totals| totals.brokers.values().map(|counts| counts.held()).sum::<u64>();
                inspection.fault(format!(
                    "the totals disagree: {} records were found, {} of them unfinished, and there should be {} and {}",
                    seen.records(),
                    held(&seen),
                    expected.records(),
                    held(&expected)
                ));
            }
        }
        Ok(Inspection { keys: seen.keys(), groups: groups.into_values().collect(), ..inspection })
    }
}

fn group(groups: &mut BTreeMap<(String, String, State), Group>, status: &Status) {
    let Status { metadata, .. } = status;
    let mut key =
        (metadata.broker.clone(), metadata.destination().map(|it| it.to_string()).unwrap_or_default(), status.state());
    if groups.len() >= MAX_GROUPS && !groups.contains_key(&key) {
        key.1 = "*".into();
    }
    let accepted_at = metadata.accepted_at.get();
    let group = groups.entry(key).or_insert_with_key(|(broker, destination, state)| Group {
        broker: broker.clone(),
        destination: destination.clone(),
        state: *state,
        messages: 0,
        bytes: 0,
        oldest: accepted_at,
    });
    group.messages += 1;
    group.bytes += if status.is_held() { metadata.body_bytes.into() } else { 0 };
    group.oldest = group.oldest.min(accepted_at);
}
