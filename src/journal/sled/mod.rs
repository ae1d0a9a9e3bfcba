//! sled behind [`Disk`](super::disk::Disk), with every workaround that it needs.

pub mod database;
pub mod host_sync;
mod metadata;
pub mod packs;
mod slabs;
