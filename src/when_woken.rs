//! Spares a busy task from polling a future that seldom has news.

use futures_util::{StreamExt, stream::FuturesUnordered};

/// Polls `future` only after its own waker has been used, and not whenever its task runs.
pub async fn when_woken<T>(future: impl Future<Output = T>) -> T {
    FuturesUnordered::from_iter([future]).next().await.expect("it has one future")
}
