//! sled's metadata files, which say where each leaf is: a snapshot `snapshot_N`, and the logs `log_M` that follow it.
//!
//! The pinned version of sled fixes their format:
//!
//! | Part | Bytes, little-endian |
//! | --- | --- |
//! | a snapshot or a log | any number of frames |
//! | a frame | length of the payload (6), checksum of the length (2), payload in zstd, checksum of all that (4) |
//! | a record in a payload | leaf (8), tree (8), location (8), length of the key (8), key |
//! | a location | slot (7), then 1 + the slab's rank by slot size (1); or 0 for a leaf that was freed |

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read},
    path::{Path, PathBuf},
};

use crate::journal::disk::damaged;

const SNAPSHOT: &str = "snapshot_";
const LOG: &str = "log_";
const SLOT_BITS: u32 = 56;
const CHECKSUM_MASK: u32 = 0xAF;

fn folder(database: &Path) -> PathBuf {
    database.join("metadata")
}

/// The files of one kind, in the order of their numbers.
fn list(database: &Path, prefix: &str) -> io::Result<Vec<(u64, PathBuf)>> {
    let entries = match fs::read_dir(folder(database)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| u64::from_str_radix(name.strip_prefix(prefix)?, 16).ok());
        files.extend(number.map(|number| (number, entry.path())));
    }
    files.sort();
    Ok(files)
}

/// Completes an opening that a crash interrupted. Call it before every opening.
///
/// An opening merges the logs into a new snapshot, deletes the old files, and only then starts a new log. If the next
/// opening finds no log after the snapshot, it gives its new snapshot the old one's name and then deletes it, which
/// loses the whole database.
pub fn finish_interrupted_opening(database: &Path) -> io::Result<()> {
    let mut snapshots = list(database, SNAPSHOT)?;
    let Some((newest, _)) = snapshots.pop() else { return Ok(()) };
    if list(database, LOG)?.iter().all(|(number, _)| *number <= newest) {
        let next = newest.checked_add(1).ok_or_else(|| damaged("sled's snapshot has an impossible number"))?;
        File::create_new(folder(database).join(format!("{LOG}{next:016x}")))?;
    }
    // sled ignores older snapshots, but never deletes them.
    for (_, outdated) in snapshots {
        File::open(folder(database))?.sync_all()?;
        fs::remove_file(outdated)?;
    }
    Ok(())
}

/// sled's background thread can hold its lock a moment after the database is dropped, and an opening would then fail.
pub fn wait_until_unlocked(database: &Path) -> io::Result<()> {
    File::open(folder(database))?.lock()
}

/// Visits the slab's rank and the slot of every record. Call it only while the database is closed.
pub fn for_each_slot(database: &Path, mut visit: impl FnMut(usize, u64) -> io::Result<()>) -> io::Result<()> {
    let snapshots = list(database, SNAPSHOT)?;
    if snapshots.last().map_or(Ok(0), |(_, path)| path.metadata().map(|file| file.len()))? == 0 {
        return Err(damaged("sled's metadata has no snapshot"));
    }
    for (_, path) in snapshots.into_iter().chain(list(database, LOG)?) {
        let bytes = fs::read(path)?;
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let payload = take_frame(&mut rest).ok_or_else(|| damaged("a frame of sled's metadata is damaged"))?;
            read_locations(payload, &mut visit).map_err(damaged)?;
        }
    }
    Ok(())
}

/// Removes one frame from the start of `bytes`, and returns its payload.
fn take_frame<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    const HEADER_BYTES: usize = 8;
    let payload_bytes = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?) & ((1 << 48) - 1)).ok()?;
    let (frame, rest) = bytes.split_at_checked(payload_bytes.checked_add(HEADER_BYTES)?)?;
    let (checksum, rest) = rest.split_first_chunk()?;
    *bytes = rest;
    (crc32fast::hash(frame) ^ CHECKSUM_MASK == u32::from_le_bytes(*checksum)).then(|| &frame[HEADER_BYTES..])
}

fn read_locations(payload: &[u8], visit: &mut impl FnMut(usize, u64) -> io::Result<()>) -> io::Result<()> {
    let mut records = BufReader::new(zstd::Decoder::with_buffer(payload)?);
    while !records.fill_buf()?.is_empty() {
        let mut fields = [[0; 8]; 4];
        records.read_exact(fields.as_flattened_mut())?;
        let [_leaf, _tree, location, key_bytes] = fields.map(u64::from_le_bytes);
        if io::copy(&mut records.by_ref().take(key_bytes), &mut io::sink())? < key_bytes {
            return Err(damaged("a record of sled's metadata is cut short"));
        }
        if location != 0 {
            let rank = ((location >> SLOT_BITS) as usize).checked_sub(1);
            visit(rank.ok_or_else(|| damaged("a leaf is in no slab"))?, location & ((1 << SLOT_BITS) - 1))?;
        }
    }
    Ok(())
}
