//! The journal's folder: its lock, its format marker, its count of flushes, and the free space around it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileExt as _, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytesize::{ByteSize, MIB};
use fs4::FileExt;

use super::{
    disk::damaged,
    record::{FORMAT_VERSION, unknown_version},
    watchdog::Heartbeat,
};

const DEFAULT_MIN_FREE: u64 = 256 * MIB;
const MAX_RESERVE: u64 = 16 * MIB;
/// How old a reading of the free space may be. [`Folder::make_room`] takes one before each flush, and a busy journal reuses
/// that. It misses what that flush has written, which is little if it was this quick.
const FREE_SPACE_LASTS: Duration = Duration::from_millis(5);

pub struct Folder {
    path: PathBuf,
    /// The format version that the journal has.
    pub version: u32,
    /// Keeps other processes out. sled has a lock of its own, but releases it at every reopening.
    _lock: File,
    /// The number of the last flush, and its complement. sled mistakes damage in its log for a torn write, and silently
    /// rolls back to an earlier flush; this file detects that. It is written after each flush and never synced, so it
    /// can lag behind the database but never lead it.
    flushes: File,
    min_free: u64,
    /// Whether the file `reserve` holds disk space. It is given up when something else fills the disk, so that
    /// confirmed messages can still be removed.
    reserved: bool,
    /// The last reading of the free space, and when it was taken.
    last_free: Option<(u64, Instant)>,
}

impl Folder {
    pub fn open(path: &Path, min_free: Option<ByteSize>) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let mut folder = Self::lock(path)?;
        folder.min_free = min_free.map_or(DEFAULT_MIN_FREE.min(fs4::total_space(path)? / 10), |size| size.as_u64());
        folder.free_space()?;
        folder.make_room()?;
        // An earlier release would overlook the trees that it does not know, so it must refuse the folder from now on.
        if folder.version < FORMAT_VERSION {
            folder.version = write_format(path)?;
        }
        Ok(folder)
    }

    /// Opens the folder for reading, and fails if it holds no journal.
    pub fn existing(path: &Path) -> io::Result<Self> {
        if !["db", "db.new"].iter().any(|name| path.join(name).is_dir()) {
            return Err(io::Error::new(ErrorKind::NotFound, "there is no journal there"));
        }
        Self::lock(path)
    }

    fn lock(path: &Path) -> io::Result<Self> {
        let lock = File::options().create(true).append(true).open(path.join("lock"))?;
        File::try_lock(&lock).map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::new(
                ErrorKind::ResourceBusy,
                "another process is using it; stop that gateway first, or use another folder. An export or an import can also go through it, with --url",
            ),
            TryLockError::Error(error) => error,
        })?;
        let version = read_format(path)?;
        let flushes = File::options().create(true).truncate(false).read(true).write(true).open(path.join("flushes"))?;
        let folder = Self {
            path: path.into(),
            version,
            _lock: lock,
            flushes,
            min_free: 0,
            reserved: path.join("reserve").exists(),
            last_free: None,
        };
        folder.finish_swap()?;
        Ok(folder)
    }

    pub fn note_flush(&self, number: u64) -> io::Result<()> {
        self.flushes.write_all_at([number, !number].map(u64::to_be_bytes).as_flattened(), 0)
    }

    /// `found` is the number of the last flush that the database has.
    pub fn check_flushes(&self, found: u64) -> io::Result<()> {
        let mut halves = [[0; 8]; 2];
        let _ = self.flushes.read_exact_at(halves.as_flattened_mut(), 0);
        match halves.map(u64::from_be_bytes) {
            [noted, complement] if noted == !complement && noted > found => Err(damaged(format!(
                "its last {} of {noted} writes are missing, so it may lack messages or repeat them",
                noted - found
            ))),
            _ => Ok(()),
        }
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("db")
    }

    pub fn min_free(&self) -> u64 {
        self.min_free
    }

    /// The bytes free on the volume, after taking the reserve if there is room for it.
    pub fn free_space(&mut self) -> io::Result<u64> {
        let recent = self.last_free.filter(|(_, at)| self.reserved && at.elapsed() < FREE_SPACE_LASTS);
        let (free, size) = (recent.map_or_else(|| self.measure(), |(free, _)| Ok(free))?, self.reserve_size());
        if self.reserved || size == 0 || free <= self.min_free + 2 * size {
            return Ok(free);
        }
        self.reserved = true;
        if let Err(error) = File::create(self.path.join("reserve"))?.allocate(size) {
            tracing::warn!(%error, "cannot reserve disk space; if the disk fills completely, the gateway will stop");
        }
        self.measure()
    }

    fn measure(&mut self) -> io::Result<u64> {
        fs4::available_space(&self.path).inspect(|free| self.last_free = Some((*free, Instant::now())))
    }

    /// Deletes the reserve file if the disk is full. Call it just before writing: any sooner, and whatever filled the
    /// disk would take that space too.
    pub fn make_room(&mut self) -> io::Result<()> {
        if self.reserved && self.measure()? < self.reserve_size() {
            fs::remove_file(self.path.join("reserve"))?;
            self.reserved = false;
        }
        Ok(())
    }

    /// Whether `bytes` can be written without giving up the reserve, which is kept for flushes.
    pub fn has_room_beside_reserve(&self, bytes: u64) -> io::Result<bool> {
        let threshold = if self.reserved { self.reserve_size() } else { 0 };
        Ok(fs4::available_space(&self.path)? >= threshold + bytes)
    }

    fn reserve_size(&self) -> u64 {
        MAX_RESERVE.min(self.min_free / 2)
    }

    /// Earlier builds shrank a database by copying it to `db.new` and swapping the two. This completes a swap that was
    /// interrupted, or discards a copy that never got that far.
    fn finish_swap(&self) -> io::Result<()> {
        let replacement = self.path.join("db.new");
        if !self.database().try_exists()? && replacement.try_exists()? {
            fs::rename(&replacement, self.database())?;
        }
        File::open(&self.path)?.sync_all()?;
        for leftover in [replacement, self.path.join("db.old")] {
            if leftover.try_exists()? {
                fs::remove_dir_all(leftover)?;
            }
        }
        Ok(())
    }

    /// Syncs the journal's files, and the folders that lead to it. sled does not sync everything that it creates, and a
    /// journal that was just copied here may not be on the disk at all. Call it before sled is opened, so that the copy
    /// is whole before sled changes it, and again before the first flush.
    pub fn sync_all(&self, heartbeat: &Heartbeat) -> io::Result<()> {
        if self.database().try_exists()? {
            sync_tree(&self.database(), heartbeat)?;
        }
        File::open(self.path.join("format"))?.sync_all()?;
        let path = self.path.canonicalize()?;
        let device = path.metadata()?.dev();
        // The gateway cannot have created a folder that it may not read, or one on another file system.
        for folder in path.ancestors().map_while(|folder| File::open(folder).ok()) {
            if folder.metadata()?.dev() != device {
                break;
            }
            match folder.sync_all() {
                Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => break,
                result => result?,
            }
        }
        Ok(())
    }
}

fn sync_tree(folder: &Path, heartbeat: &Heartbeat) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let synced = match entry.file_type()? {
            kind if kind.is_dir() => sync_tree(&entry.path(), heartbeat),
            kind if kind.is_file() => heartbeat.during(|| File::open(entry.path())?.sync_all()),
            _ => Ok(()),
        };
        // sled deletes outdated metadata files in the background.
        synced.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    }
    File::open(folder)?.sync_all()
}

/// Runs before sled sees the folder, because sled writes to whatever it opens.
fn read_format(path: &Path) -> io::Result<u32> {
    match fs::read_to_string(path.join("format")).map(|found| found.trim().parse()) {
        Ok(Ok(version @ 1..=FORMAT_VERSION)) => Ok(version),
        Ok(Ok(version)) => Err(unknown_version(format_args!("format version {version}"))),
        Ok(Err(_)) => Err(bad_marker()),
        Err(error) if error.kind() == ErrorKind::InvalidData => Err(bad_marker()),
        Err(error) if error.kind() == ErrorKind::NotFound => write_format(path),
        Err(error) => Err(error),
    }
}

fn write_format(path: &Path) -> io::Result<u32> {
    let draft = path.join("format.new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{FORMAT_VERSION}")?;
    file.sync_all()?;
    fs::rename(draft, path.join("format")).map(|()| FORMAT_VERSION)
}

fn bad_marker() -> io::Error {
    damaged("the file `format` does not hold a version number; delete it, and the records' own versions are checked")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_anywhere_in_a_swap_leaves_one_whole_database() {
        let _turn = crate::journal::take_turn();
        for (found, expected) in [(["db", "db.new"], "db"), (["db.old", "db.new"], "db.new"), (["db.old", "db"], "db")]
        {
            let dir = tempfile::tempdir().unwrap();
            for name in found {
                fs::create_dir(dir.path().join(name)).unwrap();
                fs::write(dir.path().join(name).join("origin"), name).unwrap();
            }
            let folder = Folder::open(dir.path(), None).unwrap();
            assert_eq!(fs::read_to_string(folder.database().join("origin")).unwrap(), expected);
            assert!(!dir.path().join("db.new").exists() && !dir.path().join("db.old").exists());
        }
    }
}
