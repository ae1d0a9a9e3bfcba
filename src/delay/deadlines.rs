//! Passes the journal's deadlines for one broker, each once the gateway has heard all that could change its outcome.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::WaitWatch;
use crate::{
    cluster::{log::SharedLog, upgrade::Upgrade},
    error::{Code, Result},
    journal::{Deadlines, Lane},
};

/// A report that was on its way at a deadline has been confirmed after this long.
const ROUND: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(10);
/// One lane holds up the others for no longer than this.
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// It never returns.
pub async fn pass_deadlines(log: Arc<SharedLog>, waits: Arc<WaitWatch>, upgrade: Arc<Upgrade>) {
    loop {
        let until = Timestamp::now();
        sleep(ROUND).await;
        let Some(since) = waits.working_since() else { continue };
        if let Err(error) = pass_round(&log, &waits, &upgrade, since, until).await
            && !matches!(error.code, Code::BrokerUnavailable | Code::QueueNotFound | Code::ShuttingDown)
        {
            tracing::error!(%error, "reports cannot be read, so nothing becomes overdue");
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}

async fn pass_round(
    log: &SharedLog,
    waits: &WaitWatch,
    upgrade: &Upgrade,
    since: Timestamp,
    until: Timestamp,
) -> Result<()> {
    upgrade.read_reports().await?;
    let (journal, broker, until) = (log.journal(), log.broker().name(), until.into());
    for lane in journal.due_lanes(broker.clone(), until).await? {
        let may_pass = match lane {
            Lane::Scheduled => waits.has_no_late_messages().await?,
            Lane::Copies => waits.has_no_late_copies().await?,
            Lane::Tracking | Lane::Holders => true,
        };
        if may_pass {
            log.barrier().await?;
            let (present, ends_at) = (Arc::new(log.informed_journals()), Instant::now() + LONGEST_TURN);
            let deadlines = || Deadlines {
                broker: broker.clone(),
                lane,
                until,
                hearing_since: since.into(),
                present: present.clone(),
            };
            while journal.pass_deadlines(deadlines()).await? > 0 && Instant::now() < ends_at {}
        }
    }
    Ok(())
}
