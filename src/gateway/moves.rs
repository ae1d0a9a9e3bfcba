//! Starting, listing and cancelling the redrives that run in the background.

use super::{BulkLimit, RequestContext, queues::inspectable_queue};
use crate::{
    access::Target,
    cluster::{PROMPT, call},
    components::Backend,
    config::Right,
    dead_letters::{DeadFilter, Disposal, Move, MoveSource, Pace, PageRequest, RemovalRequest},
    error::{Code, Error, Result, quoted},
    message::{MessageId, QueueName},
};

call! {
    ListMoves { broker: String, source: MoveSource, cancel: Option<MessageId> } -> Vec<Move>, Control, |_| PROMPT
}

/// Where a move sends the dead letters, and how fast.
pub struct MoveOptions {
    /// Without one, each goes back to the queue that it died in.
    pub destination: Option<QueueName>,
    /// Messages a second.
    pub rate: Option<u32>,
}

impl MoveOptions {
    pub fn new(destination: Option<&str>, rate: Option<u32>) -> Result<Self> {
        if rate == Some(0) {
            return Err(Error::invalid("rate: give at least 1"));
        }
        let destination = destination.map(QueueName::new).transpose().map_err(|error| error.at("destination"))?;
        Ok(Self { destination, rate })
    }
}

pub struct Moves {
    /// Newest first.
    pub moves: Vec<Move>,
    /// Why a replica's moves are missing, if any are.
    pub unanswered: Option<Error>,
}

/// The dead letters that a move is for.
struct Selected {
    subject: QueueName,
    kept_in: Option<QueueName>,
    filter: DeadFilter,
    total: usize,
    is_truncated: bool,
    /// For the audit log.
    description: String,
}

impl RequestContext {
    /// Counts the queue's dead letters that pass the filter, and starts to move that many. So a letter that dies again
    /// does not keep the move running.
    pub async fn start_redrive(
        &self,
        broker: &str,
        queue: &str,
        filter: DeadFilter,
        extent: BulkLimit,
        options: MoveOptions,
    ) -> Result<Move> {
        let queue = inspectable_queue(queue)?;
        let backend = self.require(Right::Manage, broker, Target::Queue(&queue))?;
        let max = extent.limit(!filter.admits_all())?;
        self.check_dead_filter(&filter)?;
        self.check_move(backend, &MoveSource::Queue(queue.clone()), &options).await?;
        let shortest = PageRequest { is_newest_first: false, cursor: None, is_backwards: false, max: 1, max_bytes: 0 };
        let scanner = backend.dead_letters.scanner(self.tenant());
        let (page, _) = backend.dead_letters.list(queue.clone(), filter.clone(), shortest, scanner).await?;
        let selected = Selected {
            description: format!("the dead letters of {queue}: {}", filter.describe()),
            subject: queue,
            kept_in: None,
            filter,
            total: page.total.min(max),
            is_truncated: page.truncated && page.total < max,
        };
        self.start(backend, selected, options)
    }

    /// Starts to move all that is in the dead-letter queue `holder`.
    pub async fn start_move(&self, broker: &str, holder: QueueName, options: MoveOptions) -> Result<Move> {
        let backend = self.require(Right::Manage, broker, Target::Queue(&holder))?;
        let census = backend.census(&self.relay(), Some(vec![holder.clone()])).await?;
        let counts = backend.count(&self.relay(), &holder, &census).await?;
        // The move waits for the leases on an ordered queue.
        let total = counts.scannable() + counts.window.map_or(0, |window| window.holding.leased);
        let subject = match backend.broker.known().holds_letters(&holder) {
            true => Some(holder.clone()),
            false => holder.dead_letter_source(),
        };
        let subject =
            subject.ok_or_else(|| Error::invalid(format!("{holder} is not the dead-letter queue of any queue")))?;
        self.check_move(backend, &MoveSource::Holder(holder.clone()), &options).await?;
        let selected = Selected {
            description: format!("the dead letters in {holder}"),
            subject,
            kept_in: Some(holder),
            filter: DeadFilter::default(),
            total,
            is_truncated: false,
        };
        self.start(backend, selected, options)
    }

    pub async fn redrives(&self, broker: &str, queue: &str) -> Result<Moves> {
        let source = MoveSource::Queue(inspectable_queue(queue)?);
        let found = self.moves(broker, &source, None).await?;
        // A misspelt name must not look like a queue that has none.
        if found.moves.is_empty() {
            let backend = self.require(Right::Inspect, broker, Target::Queue(source.name()))?;
            backend.broker.manager().find_queue(source.name()).await?;
        }
        Ok(found)
    }

    /// A redrive that has ended stays as it is.
    pub async fn cancel_redrive(&self, broker: &str, queue: &str, id: &str) -> Result<Move> {
        let source = MoveSource::Queue(inspectable_queue(queue)?);
        let id = id.parse().map_err(|_| Error::invalid(format!("{} is not the id of a redrive", quoted(id))))?;
        self.cancel_move(broker, &source, id).await
    }

    pub async fn cancel_move(&self, broker: &str, source: &MoveSource, id: MessageId) -> Result<Move> {
        let Moves { moves, unanswered } = self.moves(broker, source, Some(id)).await?;
        moves.into_iter().find(|task| task.id == id).ok_or_else(|| {
            unanswered.unwrap_or_else(|| {
                Code::RedriveNotFound.with(format!(
                    "{} has no redrive {id}. A gateway forgets its redrives when it restarts",
                    source.name()
                ))
            })
        })
    }

    /// The moves from `source` on every replica. The one with the id `cancel` is cancelled first.
    pub async fn moves(&self, broker: &str, source: &MoveSource, cancel: Option<MessageId>) -> Result<Moves> {
        let mut found = self.related_moves(broker, source, cancel).await?;
        found.moves.retain(|task| source.covers(task));
        Ok(found)
    }

    /// The same, with the moves of other queues that share a dead-letter queue. Those are not for the caller to see.
    pub(super) async fn related_moves(
        &self,
        broker: &str,
        source: &MoveSource,
        cancel: Option<MessageId>,
    ) -> Result<Moves> {
        let right = if cancel.is_some() { Right::Manage } else { Right::Inspect };
        let backend = self.authorize(right, broker, Target::Queue(source.name()))?;
        let replies =
            self.relay().ask_answering(&ListMoves { broker: broker.into(), source: source.clone(), cancel }).await;
        let unanswered = replies.0.iter().find_map(|(_, reply)| reply.as_ref().err().cloned());
        let mut moves = replies.partial().concat();
        moves.extend(backend.dead_letters.moves(source, cancel)?);
        moves.sort_by_key(|task| std::cmp::Reverse(task.id));
        Ok(Moves { moves, unanswered })
    }

    /// If a replica that does not answer runs a move, its lock on the dead-letter queue keeps the two apart.
    async fn check_move(&self, backend: &Backend, source: &MoveSource, options: &MoveOptions) -> Result<()> {
        let broker = backend.broker.name();
        let holders = backend.dead_letters.holders_of_source(source)?;
        if let Some(destination) = &options.destination {
            self.require(Right::Manage, broker, Target::Queue(destination))?;
            // They would stay where they are, and lose the record of their deaths.
            if holders.contains(destination) {
                return Err(Error::invalid(format!("destination: {destination} is where these dead letters are")));
            }
            backend.broker.manager().find_queue(destination).await?;
        }
        self.related_moves(broker, source, None).await?.moves.iter().try_for_each(|it| it.check_leaves_free(&holders))
    }

    fn start(&self, backend: &Backend, selected: Selected, options: MoveOptions) -> Result<Move> {
        let Selected { subject, kept_in, filter, total, is_truncated, description } = selected;
        let audit = self.audit("redrive", backend.broker.name(), description);
        let disposal = options.destination.map_or_else(|| self.redrive_where_allowed(backend), Disposal::RedriveTo);
        let pace = Pace::new(backend.dead_letters.scanner(self.tenant()), options.rate);
        let request = RemovalRequest { subject, kept_in, filter, listed: None, max: total, disposal, pace };
        let context = self.clone();
        backend.dead_letters.start_move(request, is_truncated, async move { context.revoked().await }, |result| {
            audit.finish_with_count(result)
        })
    }
}
