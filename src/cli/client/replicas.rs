//! `consign replicas …`.

use std::io::{self, Write};

use clap::{Args, Subcommand};
use reqwest::Method;

use super::{connection::Connection, remote::parse_name};
use crate::{
    api::model::Status,
    cli::{Failure, terminal::plain},
};

/// Deal with a replica that is away with messages. `consign status` lists those.
#[derive(Args)]
#[command(after_help = "Example:\n  consign replicas forget consign-2")]
pub struct ReplicasArgs {
    #[command(subcommand)]
    command: ReplicasCommand,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum ReplicasCommand {
    /// Give up on its messages. If you still have its journal, `consign journal import` saves them instead.
    Forget {
        /// Its cluster.node.
        #[arg(value_parser = parse_name)]
        name: String,
    },
}

pub async fn run(
    ReplicasArgs { command: ReplicasCommand::Forget { name }, mut connection }: ReplicasArgs,
) -> Result<(), Failure> {
    connection.broker = None;
    connection.open()?.call(Method::DELETE, &["replicas", &name]).send::<Status>().await?;
    Ok(writeln!(io::stdout(), "replica {} is forgotten; its groups take publishes again", plain(&name))?)
}
