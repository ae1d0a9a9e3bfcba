//! The journal's folder: its lock, its format marker, and the free space around it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use bytesize::{ByteSize, MIB};
use fs4::FileExt;

use super::record::{VERSION, unknown_version};

const DEFAULT_FLOOR: u64 = 256 * MIB;
const MAX_RESERVE: u64 = 16 * MIB;

pub struct Folder {
    path: PathBuf,
    /// sled has a lock of its own, but lets go of it at every reopening.
    _lock: File,
    floor: u64,
    /// Whether the file `reserve` holds disk space. It is given up when something else fills the disk, so that
    /// confirmed messages can still be removed.
    reserved: bool,
}

impl Folder {
    pub fn open(path: &Path, min_free: Option<ByteSize>) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let lock = File::options().create(true).append(true).open(path.join("lock"))?;
        File::try_lock(&lock).map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another process is using it; each gateway needs its own"),
            TryLockError::Error(error) => error,
        })?;
        let floor = min_free.map_or(DEFAULT_FLOOR.min(fs4::total_space(path)? / 10), |size| size.as_u64());
        let mut folder = Self { path: path.into(), _lock: lock, floor, reserved: path.join("reserve").exists() };
        folder.check_format()?;
        folder.free_space()?;
        folder.make_room()?;
        folder.finish_swap()?;
        Ok(folder)
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("db")
    }

    /// Where a replacement for the database is built.
    pub fn replacement(&self) -> PathBuf {
        self.path.join("db.new")
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    /// The bytes free on the volume, after taking the reserve if there is room for it.
    pub fn free_space(&mut self) -> io::Result<u64> {
        let (free, size) = (fs4::available_space(&self.path)?, self.reserve_size());
        if self.reserved || size == 0 || free <= self.floor + 2 * size {
            return Ok(free);
        }
        self.reserved = true;
        if let Err(error) = File::create(self.path.join("reserve"))?.allocate(size) {
            tracing::warn!(%error, "cannot reserve disk space; if the disk fills completely, the gateway will stop");
        }
        fs4::available_space(&self.path)
    }

    /// Gives up the reserve if the disk is full. Call it just before writing: any sooner, and whatever filled the
    /// disk would take that space too.
    pub fn make_room(&mut self) -> io::Result<()> {
        if self.reserved && fs4::available_space(&self.path)? < self.reserve_size() {
            fs::remove_file(self.path.join("reserve"))?;
            self.reserved = false;
        }
        Ok(())
    }

    fn reserve_size(&self) -> u64 {
        MAX_RESERVE.min(self.floor / 2)
    }

    /// Puts a complete, closed replacement in the place of the closed database.
    pub fn swap(&self) -> io::Result<()> {
        self.sync()?;
        fs::rename(self.database(), self.path.join("db.old"))?;
        self.sync()?;
        self.finish_swap()
    }

    /// Completes a swap that has begun, or discards a replacement that never got that far.
    fn finish_swap(&self) -> io::Result<()> {
        if !self.database().try_exists()? && self.replacement().try_exists()? {
            fs::rename(self.replacement(), self.database())?;
        }
        self.sync()?;
        for leftover in [self.replacement(), self.path.join("db.old")] {
            if leftover.try_exists()? {
                fs::remove_dir_all(leftover)?;
            }
        }
        Ok(())
    }

    /// Runs before sled sees the folder, because sled writes to whatever it opens.
    fn check_format(&self) -> io::Result<()> {
        let marker = self.path.join("format");
        match fs::read_to_string(&marker) {
            Ok(found) if found.trim() == VERSION.to_string() => Ok(()),
            Ok(found) => Err(unknown_version(found.trim().escape_debug())),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let draft = self.path.join("format.new");
                let mut file = File::create(&draft)?;
                writeln!(file, "{VERSION}")?;
                file.sync_all()?;
                fs::rename(draft, marker)
            }
            Err(error) => Err(error),
        }
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_anywhere_in_a_swap_leaves_one_whole_database() {
        for (found, expected) in [(["db", "db.new"], "db"), (["db.old", "db.new"], "db.new"), (["db.old", "db"], "db")]
        {
            let dir = tempfile::tempdir().unwrap();
            for name in found {
                fs::create_dir(dir.path().join(name)).unwrap();
                fs::write(dir.path().join(name).join("origin"), name).unwrap();
            }
            let folder = Folder::open(dir.path(), None).unwrap();
            assert_eq!(fs::read_to_string(folder.database().join("origin")).unwrap(), expected);
            assert!(!folder.replacement().exists() && !dir.path().join("db.old").exists());
        }
    }
}
