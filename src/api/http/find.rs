use super::{input::Params, operation::Operation, output::Reply};
use crate::{
    api::model::{
        dead::LetterView,
        find::{FindQuery, FindingsView, FoundLetterView, FoundRecordView},
        messages::StatusView,
    },
    error::Result,
    gateway::{FindRequest, RequestContext},
};

pub fn operations() -> Vec<Operation> {
    vec![Operation::new("GET /v1/find", "findMessages", find)
        .summary(
            "Search for a message",
            "It looks in the journals and the leases of all replicas, and in the dead letters of the queues that the token \
             may inspect. It cannot look at a queue's ready messages.",
        )
        .success(200, "What it found. A place that it could not search is in `places`, and is no error.")]
}

async fn find(context: RequestContext, input: Params<FindQuery>) -> Result<Reply<FindingsView<'static>>> {
    let FindQuery { q, broker, queue, max, timeout, body_encoding } = input.query()?;
    let (max_bytes, timeout) = (context.limits().request.as_u64() as usize, timeout.map(Into::into));
    let findings = context.find_messages(FindRequest { text: q, broker, queue, max, max_bytes, timeout }).await?;
    let complete = findings.is_complete();
    let dead_letters = findings.dead_letters.iter().map(|found| FoundLetterView {
        broker: (*found.broker).into(),
        queue: (*found.queue).into(),
        matched_by: found.matched_by,
        letter: LetterView::new(&found.letter, body_encoding),
    });
    Ok(Reply::ok(&FindingsView {
        messages: findings.messages,
        dead_letters: dead_letters.collect(),
        leases: findings.leases,
        journal: findings
            .journal
            .iter()
            .map(|it| FoundRecordView { matched_by: it.matched_by, status: StatusView::new(&context, &it.status) })
            .collect(),
        places: findings.places,
        complete,
        truncated: findings.truncated,
    }))
}
