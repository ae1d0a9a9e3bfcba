//! Dead letters.

use jiff::Timestamp;

use super::{Gateway, topology::inspectable_queue};
use crate::{
    consume::{Filter, Page, Removal},
    error::{Error, Result},
};

const DEFAULT_PAGE: usize = 100;

/// A filter as either protocol received it.
#[derive(Default)]
pub struct Selection {
    pub ids: Option<Vec<String>>,
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub cause: Option<String>,
    pub header: Option<String>,
    pub header_value: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

pub struct Paging<'a> {
    pub max: Option<u32>,
    /// What the caller's protocol can take in one answer.
    pub max_bytes: usize,
    pub cursor: &'a str,
}

pub struct Removing {
    pub redrive: bool,
    pub all: bool,
    pub max: Option<u32>,
}

impl Gateway {
    pub async fn dead_letters(
        &self,
        broker: &str,
        queue: &str,
        selection: Selection,
        paging: Paging<'_>,
    ) -> Result<Page> {
        let max = paging.max.map_or(DEFAULT_PAGE.min(self.limits.batch), |max| max as usize);
        self.check_max(max)?;
        let cursor = Some(paging.cursor).filter(|cursor| !cursor.is_empty()).map(str::parse).transpose()?;
        let dead_letters = &self.backend(broker)?.dead_letters;
        dead_letters.list(inspectable_queue(queue)?, self.filter(selection)?, cursor, max, paging.max_bytes).await
    }

    pub async fn remove_dead_letters(
        &self,
        broker: &str,
        queue: &str,
        selection: Selection,
        how: Removing,
    ) -> Result<Removal> {
        let filter = self.filter(selection)?;
        match (how.all, filter == Filter::default()) {
            (false, true) => return Err(Error::invalid("say which dead letters: give ids, a filter, or all: true")),
            (true, false) => return Err(Error::invalid("all: it cannot go with ids or a filter")),
            _ if how.max == Some(0) => return Err(Error::invalid("max: give at least 1")),
            _ => {}
        }
        let max = how.max.map_or(usize::MAX, |max| max as usize);
        self.backend(broker)?.dead_letters.remove(inspectable_queue(queue)?, filter, max, how.redrive).await
    }

    fn filter(&self, selection: Selection) -> Result<Filter> {
        let Selection { ids, message_id, correlation_id, cause, header, header_value, since, until } = selection;
        if header.is_some() != header_value.is_some() {
            return Err(Error::invalid("give header and header_value together"));
        }
        if let Some(ids) = &ids {
            self.check_count("ids", ids.len())?;
        }
        let ids = ids.map(|ids| ids.iter().map(|id| id.trim().to_lowercase()).collect());
        let cause = cause.map(|cause| cause.trim().to_lowercase());
        Ok(Filter { ids, message_id, correlation_id, cause, header: header.zip(header_value), since, until })
    }
}
