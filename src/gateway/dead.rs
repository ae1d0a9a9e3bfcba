//! Dead letters.

use super::{Extent, Gateway, Paging, Selection, topology::inspectable_queue};
use crate::{
    consume::{DeadFilter, Page, Removal},
    error::Result,
};

/// The usual filter, and a cause of death.
pub type DeadSelection = (Selection, Option<String>);

impl Gateway {
    pub async fn dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        paging: Paging<'_>,
    ) -> Result<Page> {
        let max = self.page_size(&paging)?;
        let cursor = Some(paging.cursor).filter(|cursor| !cursor.is_empty()).map(str::parse).transpose()?;
        let dead_letters = &self.backend(broker)?.dead_letters;
        dead_letters.list(inspectable_queue(queue)?, self.dead_filter(which)?, cursor, max, paging.max_bytes).await
    }

    pub async fn remove_dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        extent: Extent,
        redrive: bool,
    ) -> Result<Removal> {
        let max = extent.limit(which != DeadSelection::default())?;
        let filter = self.dead_filter(which)?;
        self.backend(broker)?.dead_letters.remove(inspectable_queue(queue)?, filter, max, redrive).await
    }

    fn dead_filter(&self, (selection, cause): DeadSelection) -> Result<DeadFilter> {
        Ok(DeadFilter { filter: self.filter(selection)?, cause: cause.map(|cause| cause.trim().to_lowercase()) })
    }
}
