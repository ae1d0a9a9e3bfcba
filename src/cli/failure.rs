//! Why a command failed, and the exit status that tells a script.

use std::io;

use crate::{server::StartError, setting::ConfigError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Failed = 1,
    Usage = 2,
    Empty = 3,
    NotFound = 4,
    Denied = 5,
    Unavailable = 6,
    Unknown = 7,
    /// What a shell reports for a program that SIGPIPE ended.
    ClosedPipe = 141,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}")]
    Run(String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{1}")]
    With(Exit, String),
}

impl Exit {
    pub fn with(self, text: impl Into<String>) -> Failure {
        Failure::With(self, text.into())
    }
}

impl Failure {
    pub fn exit(&self) -> Exit {
        match self {
            Self::Config(_) => Exit::Usage,
            Self::Io(error) if error.kind() == io::ErrorKind::BrokenPipe => Exit::ClosedPipe,
            Self::Run(_) | Self::Io(_) => Exit::Failed,
            Self::With(exit, _) => *exit,
        }
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Config(error) => Self::Config(error),
            other => Self::Run(other.to_string()),
        }
    }
}
