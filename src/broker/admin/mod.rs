//! Declaring, inspecting and deleting, the locks, and the checks of the broker's policies and permissions.

pub mod check;
pub mod declarer;
pub mod lock;
pub mod lookup;
pub mod manage;
pub mod management;
pub mod permissions;
pub mod policies;
pub mod renew;
pub mod topology;
