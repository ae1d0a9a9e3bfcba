//! `consign groups …`.

use std::io::{self, Write};

use clap::{Args, Subcommand};

use super::{
    answer::Answer,
    connection::Connection,
    pull::print_body,
    remote::{Remote, parse_name},
};
use crate::{
    api::model::{
        groups::{GroupHead, GroupList, GroupListQuery, GroupView, RejectBody},
        outcome::Count,
    },
    cli::{
        Failure, note,
        terminal::{escape, print_json, print_table, short_time},
    },
};

/// List the groups of an ordered queue, or unblock one.
#[derive(Args)]
#[command(after_help = "Examples:
  consign groups list orders --state blocked
  consign groups retry orders customer-17")]
pub struct GroupsArgs {
    #[command(subcommand)]
    action: Action,
    /// Print JSON. A list has a group a line.
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// List the groups, each with its first message.
    #[command(after_help = "Example:\n  consign groups list orders --state blocked")]
    List {
        /// The ordered queue.
        #[arg(value_parser = parse_name)]
        queue: String,
        /// Only those that are blocked, in-flight or waiting. With failing, all whose first message has failed.
        #[arg(long)]
        state: Option<String>,
        /// Only those whose names start with this.
        #[arg(long, value_name = "TEXT")]
        prefix: Option<String>,
        /// Only those whose names contain this, in any letter case.
        #[arg(long, value_name = "TEXT")]
        contains: Option<String>,
    },
    /// Print the body of a group's first message, or with --json all of it.
    #[command(after_help = "Example:\n  consign groups show orders customer-17")]
    Show {
        /// The ordered queue.
        #[arg(value_parser = parse_name)]
        queue: String,
        /// The group.
        #[arg(value_parser = parse_name)]
        group: String,
    },
    /// End the backoff of a group's first message.
    #[command(after_help = "Example:\n  consign groups retry orders customer-17")]
    Retry(Head),
    /// Make a dead letter of a group's first message.
    #[command(after_help = "Example:\n  consign groups reject orders customer-17 --reason 'no such account'")]
    Reject {
        #[command(flatten)]
        head: Head,
        /// Why, for the dead letter.
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

#[derive(Args)]
struct Head {
    /// The ordered queue.
    #[arg(value_parser = parse_name)]
    queue: String,
    /// The group.
    #[arg(value_parser = parse_name)]
    group: String,
    /// Act only if the group's first message still has this id.
    #[arg(long)]
    id: Option<String>,
}

pub async fn run(GroupsArgs { action, json, connection }: GroupsArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    let (Head { queue, group, id }, reason, verb, done) = match action {
        Action::List { queue, state, prefix, contains } => {
            let (prefix, contains) = (prefix.unwrap_or_default(), contains.unwrap_or_default());
            let query = GroupListQuery { state, prefix, contains, ..GroupListQuery::default() };
            return list(&remote, &queue, query, json).await;
        }
        Action::Show { queue, group } => {
            let head: Answer<GroupHead> = remote.get(&["queues", &queue, "groups", &group]).read().await?;
            return if json { Ok(print_json(&head)?) } else { print_body(&head.message, false) };
        }
        Action::Retry(head) => (head, None, "retry", "can be pulled"),
        Action::Reject { head, reason } => (head, reason, "reject", "is a dead letter"),
    };
    let call = remote.post(&["queues", &queue, "groups", &group, verb], &RejectBody { id, reason });
    let answer: Answer<Count> = call.send().await?;
    Ok(if json {
        print_json(&answer)
    } else {
        writeln!(io::stdout(), "the first message of {} {done}", escape(&group))
    }?)
}

async fn list(remote: &Remote, queue: &str, mut query: GroupListQuery, json: bool) -> Result<(), Failure> {
    let mut groups: Vec<Answer<GroupView>> = Vec::new();
    let is_complete = loop {
        let page: GroupList<_> = remote.get(&["queues", queue, "groups"]).query(&query).read().await?;
        groups.extend(page.groups);
        let Some(next) = page.next else { break page.complete };
        query.cursor = next;
    };
    let row = |it: &Answer<GroupView>| {
        let [group, id, reason] =
            [&it.group, &it.id, &it.reason].map(|text| escape(text.as_deref().unwrap_or_default()));
        [group, escape(&it.state), it.messages.to_string(), id, it.attempt.to_string(), short_time(it.retry_at), reason]
    };
    match json {
        true => groups.iter().try_for_each(print_json)?,
        false => print_table(
            ["GROUP", "STATE", "MESSAGES", "FIRST", "ATTEMPT", "RETRY AT", "REASON"],
            groups.iter().map(row),
        )?,
    }
    if !is_complete {
        note!("the queue has more messages than its window, so the groups that are only behind that are missing");
    }
    Ok(())
}
