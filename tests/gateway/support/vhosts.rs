//! Deletes the vhosts that ended tests leave on the shared node. Each has over twenty quorum queues, and even idle ones
//! would soon take half of a core.

use std::{
    cell::RefCell,
    sync::{LazyLock, mpsc},
    thread,
};

use tokio::runtime;

use super::Node;

struct Vhost(String);

thread_local! {
    /// Each test has a thread of its own.
    static USED: RefCell<Vec<Vhost>> = const { RefCell::new(Vec::new()) };
}

static ENDED: LazyLock<mpsc::Sender<String>> = LazyLock::new(|| {
    let (ended, names) = mpsc::channel();
    thread::spawn(|| {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for name in names {
            runtime.block_on(Node::shared().eval(&format!(r#"rabbit_vhost:delete(<<"{name}">>, <<"test">>)"#)));
        }
    });
    ended
});

pub fn delete_after_test(name: String) {
    // A thread that is ending cannot start another.
    LazyLock::force(&ENDED);
    USED.with_borrow_mut(|used| used.push(Vhost(name)));
}

impl Drop for Vhost {
    fn drop(&mut self) {
        let _ = ENDED.send(self.0.clone());
    }
}
