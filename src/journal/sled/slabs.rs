//! Measures sled's data files, and truncates their unused ends.
//!
//! sled keeps each leaf in a slot of a *slab*: the file `slabs/N`, whose slots have N bytes. It moves leaves towards
//! the start of their slab as slots become free. But it truncates a slab only if a fifth of it became free since the
//! database was opened, and the journal reopens it far more often than that.
//!
//! A slot is kept if any record in sled's [`sled_metadata`] names it, even an outdated one. So a crash during a
//! truncation leaves every slot that the next opening can ask for. If anything is not as expected, nothing is
//! truncated.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::metadata;
use crate::journal::disk::damaged;

const SLAB_COUNT: usize = 78;

struct Slab {
    path: PathBuf,
    slot_bytes: u64,
    file_bytes: u64,
    /// Up to the end of the last slot that a record names.
    used_bytes: u64,
}

/// Call it only while the database is closed. An error of the kind `InvalidData` means that no file was changed.
pub fn truncate_unused(database: &Path) -> io::Result<()> {
    let mut slabs = list_slabs(&database.join("slabs"))?;
    metadata::for_each_slot(database, |rank, slot| {
        let slab = slabs.get_mut(rank);
        let slab = slab.ok_or_else(|| damaged("a leaf is in an unknown slab"))?;
        slab.used_bytes = slab.used_bytes.max((slot + 1).saturating_mul(slab.slot_bytes));
        Ok(())
    })?;
    if slabs.iter().any(|slab| slab.used_bytes > slab.file_bytes) {
        return Err(damaged("a leaf is past the end of its slab"));
    }
    for slab in slabs.iter().filter(|slab| slab.used_bytes < slab.file_bytes) {
        File::options().write(true).open(&slab.path)?.set_len(slab.used_bytes)?;
        crate::crash::point("truncating");
    }
    Ok(())
}

pub fn total_bytes(database: &Path) -> io::Result<u64> {
    fs::read_dir(database.join("slabs"))?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}

/// In the order of their slot sizes.
fn list_slabs(folder: &Path) -> io::Result<Vec<Slab>> {
    let mut slabs = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if let Some(slot_bytes) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            slabs.push(Slab { path: entry.path(), slot_bytes, file_bytes: entry.metadata()?.len(), used_bytes: 0 });
        }
    }
    if slabs.len() != SLAB_COUNT {
        return Err(damaged(format!("it has {} slabs, and should have {SLAB_COUNT}", slabs.len())));
    }
    slabs.sort_by_key(|slab| slab.slot_bytes);
    Ok(slabs)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::journal::{disk::Tree, sled::database::Trees};

    const TAIL_BYTES: u64 = 1 << 20;

    /// A closed database with one record, and a slab that has an unused end. Returns that slab.
    fn database_with_unused_end(path: &Path) -> PathBuf {
        let trees = Trees::open_for_writing(path, true).unwrap();
        trees.tree(Tree::Chunks).insert("key", "value").unwrap();
        drop(trees);
        drop(Trees::open_without_compaction(path).unwrap());
        let slab = path.join("slabs/65536");
        File::options().write(true).open(&slab).unwrap().set_len(TAIL_BYTES).unwrap();
        slab
    }

    fn sizes(path: &Path) -> BTreeMap<u64, u64> {
        list_slabs(&path.join("slabs")).unwrap().iter().map(|slab| (slab.slot_bytes, slab.file_bytes)).collect()
    }

    #[test]
    fn nothing_is_truncated_unless_all_the_metadata_can_be_read() {
        let _turn = crate::journal::take_turn();
        let dir = tempfile::tempdir().unwrap();
        let slab = database_with_unused_end(dir.path());
        let mut files = fs::read_dir(dir.path().join("metadata")).unwrap().map(|entry| entry.unwrap().path());
        let snapshot = files.find(|path| path.to_str().unwrap().contains("snapshot_")).unwrap();
        let (whole, before) = (fs::read(&snapshot).unwrap(), sizes(dir.path()));

        let cut_short = (0..whole.len()).map(|length| whole[..length].to_vec());
        let flipped = (0..whole.len()).map(|index| {
            let mut bytes = whole.clone();
            bytes[index] ^= 1;
            bytes
        });
        for bytes in cut_short.chain(flipped) {
            fs::write(&snapshot, bytes).unwrap();
            assert_eq!(truncate_unused(dir.path()).unwrap_err().kind(), io::ErrorKind::InvalidData);
            assert_eq!(sizes(dir.path()), before);
        }

        fs::write(&snapshot, whole).unwrap();
        truncate_unused(dir.path()).unwrap();
        assert_eq!(slab.metadata().unwrap().len(), 0);
        let trees = Trees::open_without_compaction(dir.path()).unwrap();
        assert_eq!(trees.tree(Tree::Chunks).get("key").unwrap().unwrap(), b"value");
    }

    #[test]
    fn a_stray_file_cannot_shift_the_ranks_of_the_slabs() {
        let _turn = crate::journal::take_turn();
        let dir = tempfile::tempdir().unwrap();
        let slab = database_with_unused_end(dir.path());
        fs::write(dir.path().join("slabs/1"), "").unwrap();
        assert!(truncate_unused(dir.path()).unwrap_err().to_string().contains("79 slabs"));
        assert_eq!(slab.metadata().unwrap().len(), TAIL_BYTES);
    }
}
