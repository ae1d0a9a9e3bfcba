//! `consign token new`.

use std::io::{self, Write};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use clap::Subcommand;

use super::Failure;
use crate::access::digest_of;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new secret, and an entry for the config file that has only its hash.
    ///
    /// Example: consign token new billing --queue 'orders*' --exchange events
    New {
        /// What logs call it. Idempotency keys belong to the name.
        #[arg(default_value = "my-service")]
        name: String,
        /// Let it publish to and consume from these queues; `*` matches any run of characters.
        #[arg(long, value_name = "PATTERN")]
        queue: Vec<String>,
        /// Let it publish to these exchanges.
        #[arg(long, value_name = "PATTERN")]
        exchange: Vec<String>,
        /// Let it read the metrics and the status.
        #[arg(long)]
        monitor: bool,
        /// Let it do everything.
        #[arg(long, conflicts_with_all = ["queue", "exchange", "monitor"])]
        admin: bool,
    },
}

pub fn run(TokenCommand::New { name, queue, exchange, monitor, admin }: TokenCommand) -> Result<(), Failure> {
    let secret = format!("consign_{}", BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
    let ([high, low], mut out) = (digest_of(&secret), io::stdout().lock());
    // A JSON string is a TOML string.
    let text = |text: &str| serde_json::Value::from(text);
    writeln!(out, "The secret, which is not stored anywhere:\n\n{secret}\n\nFor the config file:\n")?;
    writeln!(out, "[[tokens]]\nname = {}\nsecret_sha256 = [\"{high:032x}{low:032x}\"]", text(&name))?;
    for (flag, _) in [("admin", admin), ("monitor", monitor)].into_iter().filter(|(_, set)| *set) {
        writeln!(out, "{flag} = true")?;
    }
    let queues = queue.iter().map(|it| format!("{{ queue = {}, allow = [\"publish\", \"consume\"] }}", text(it)));
    let exchanges = exchange.iter().map(|it| format!("{{ exchange = {}, allow = [\"publish\"] }}", text(it)));
    let grants: String = queues.chain(exchanges).map(|grant| format!("  {grant},\n")).collect();
    if !grants.is_empty() {
        writeln!(out, "grants = [\n{grants}]")?;
    } else if !admin && !monitor {
        writeln!(out, "grants = []    # such as {{ queue = \"orders*\", allow = [\"publish\", \"consume\"] }}")?;
    }
    Ok(())
}
