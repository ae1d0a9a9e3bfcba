//! Keeps sled from syncing every file system of the host.
//!
//! Each time that sled opens a database it runs the `sync` program twice, and waits for every other program's writes.
//! It has no setting for that, but it finds the program through `PATH` and carries on if there is none.
//! [`Folder::sync_all`](crate::journal::folder::Folder::sync_all) syncs the journal's own files instead.

use std::{env, io, os::unix::process::CommandExt, process::Command};

/// It is not a folder, so no program can be found in it. An empty `PATH` would mean the working folder.
const NO_PROGRAMS: &str = "/dev/null";

/// Executes this program again, with the same process id and arguments and a `PATH` that finds nothing. Safe Rust has
/// no other way to change the environment. It returns at once if that has been done already.
///
/// Call it before the process starts a thread or reads its input.
pub fn disable_host_sync() -> io::Result<()> {
    if env::var_os("PATH").is_some_and(|path| path == NO_PROGRAMS) {
        return Ok(());
    }
    let (mut command, mut arguments) = (Command::new(env::current_exe()?), env::args_os());
    if let Some(name) = arguments.next() {
        command.arg0(name);
    }
    Err(command.args(arguments).env("PATH", NO_PROGRAMS).exec())
}
