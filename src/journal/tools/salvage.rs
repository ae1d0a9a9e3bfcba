//! Reading a database that may be damaged.
//!
//! After one failed read sled fails every read, so it is reopened. It cannot skip a damaged leaf, so a tree is read
//! from both ends, and the range between is probed. Each call runs on another thread, in case sled loops for ever.

use std::{
    io::{self, ErrorKind},
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::mpsc,
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{
    journal::{
        disk::{Blob, Slice, Source, Tree, damaged},
        sled::{
            database::{Trees, fill},
            packs::{self, Unapplied},
        },
        store::read_totals,
    },
    message::MessageId,
};

const READ_LIMIT: Duration = Duration::from_secs(5);
/// Each read that hangs occupies one thread for good.
const THREADS: usize = 16;
/// sled never evicts what a short-lived iterator read, so it is reopened after this many bytes.
const REOPEN_AT: usize = 64 << 20;
/// One millisecond, as a difference between ids.
const MILLISECOND: u128 = 1 << 80;

pub struct SalvageReader {
    path: PathBuf,
    open_limit: Duration,
    /// `None` while it is closed.
    trees: Option<Trees>,
    /// The handle that is moved to each call's thread. A call that hangs never returns it.
    lent: Option<Trees>,
    unapplied: Unapplied,
    pool: ThreadPool,
    read_bytes: usize,
    hung: usize,
}

type Visit<'a> = &'a mut dyn FnMut(&mut SalvageReader, &[u8], &[u8]) -> io::Result<()>;

fn show(key: u128) -> MessageId {
    MessageId::from_bytes(&key.to_be_bytes()).expect("an id has 16 bytes")
}

impl SalvageReader {
    pub fn open(path: PathBuf, open_limit: Duration) -> io::Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(THREADS).build().map_err(io::Error::other)?;
        let mut salvage = Self {
            path,
            open_limit,
            trees: None,
            lent: None,
            unapplied: Unapplied::default(),
            pool,
            read_bytes: 0,
            hung: 0,
        };
        salvage.call(|_| Ok(()))?;
        Ok(salvage)
    }

    /// Makes reads see the writes that are only in packs. Returns a description of each pack that cannot be read.
    pub fn replay_packs(&mut self) -> Vec<String> {
        // Without it, nothing tells an outdated pack from a current one.
        let Ok(checkpoint) = read_totals(self).map(|totals| totals.map_or(0, |totals| totals.flushes)) else {
            return vec!["the latest writes are left out, because the totals cannot be read".into()];
        };
        let (mut packs, mut errors) = (Vec::new(), Vec::new());
        for slot in 0..packs::SLOTS {
            match self.call(move |trees| trees.pack(slot)) {
                Ok(pack) => packs.extend(pack),
                Err(error) => {
                    let has_hung = error.kind() == ErrorKind::TimedOut;
                    errors.push(error);
                    // Only so many reads may hang, and the trees have far more to rescue.
                    if has_hung {
                        break;
                    }
                }
            }
        }
        let (unapplied, result) = Unapplied::replay(checkpoint, &packs);
        self.unapplied = unapplied;
        errors
            .into_iter()
            .chain(result.err())
            .map(|error| format!("some of the latest writes cannot be read: {error}"))
            .collect()
    }

    /// Visits every entry that can be read, in no set order. Returns a description of each stretch that cannot.
    pub fn each(&mut self, tree: Tree, visit: Visit) -> io::Result<Vec<String>> {
        let (mut ranges, mut gaps) = (vec![(0, u128::MAX)], Vec::new());
        let is_record = |key: &Blob| MessageId::from_bytes(key).is_some();
        let packed = self.unapplied.keys(tree).filter(|key| is_record(key));
        let mut packed: Vec<_> =
            packed.filter_map(|key| Some((key.clone(), self.unapplied.get(tree, key)??))).collect();
        packed.sort();
        while let Some((first, last)) = ranges.pop() {
            let Some((first, _)) = self.sweep(tree, (first, last), false, visit)? else { continue };
            let Some((last, error)) = self.sweep(tree, (first, last), true, visit)? else { continue };
            match self.probe(tree, first, last, &error) {
                Some(readable) => ranges.extend([(readable, last), (first, readable - 1)]),
                None => gaps.push(format!(
                    "{} messages with ids from {} to {} cannot be read: {error}",
                    tree.name(),
                    show(first),
                    show(last)
                )),
            }
        }
        packed.iter().try_for_each(|(key, value)| visit(self, key, value))?;
        Ok(gaps)
    }

    /// Reads from one end. If an error stops it, returns the nearest key that it has not covered.
    fn sweep(
        &mut self,
        tree: Tree,
        (mut first, mut last): (u128, u128),
        backwards: bool,
        visit: Visit,
    ) -> io::Result<Option<(u128, io::Error)>> {
        while first <= last {
            let (slice, result) = self.slice(tree, first, last, backwards);
            for (key, value) in &slice.entries {
                if self.unapplied.get(tree, key).is_none() {
                    visit(self, key, value)?;
                }
                let key = u128::from_be_bytes(key.first_chunk().copied().unwrap_or_default());
                (first, last) = if backwards { (first, key.saturating_sub(1)) } else { (key.saturating_add(1), last) };
            }
            match result {
                Err(error) => return Ok(Some((if backwards { last } else { first }, error))),
                Ok(()) if slice.next.is_none() => break,
                Ok(()) => {}
            }
        }
        Ok(None)
    }

    /// Looks for a readable leaf inside a stretch whose ends are not, at growing distances from each.
    fn probe(&mut self, tree: Tree, first: u128, last: u128, cause: &io::Error) -> Option<u128> {
        let steps =
            (0..16).map(|power| MILLISECOND << (2 * power)).take_while(|step| *step < last.saturating_sub(first));
        // No id is near the lowest or the highest key, and each failed probe costs an opening.
        let near_ends = |step| [(first > 0).then(|| first + step), (last < u128::MAX).then(|| last - step)];
        let mut keys = steps.flat_map(near_ends).flatten().filter(|_| cause.kind() != ErrorKind::TimedOut);
        keys.find(|key| self.get(tree, &key.to_be_bytes()).is_ok())
    }

    fn slice(&mut self, tree: Tree, first: u128, last: u128, backwards: bool) -> (Slice, io::Result<()>) {
        let read = self.call(move |trees| {
            let (entries, mut slice) =
                (trees.tree(tree).range(first.to_be_bytes()..=last.to_be_bytes()), Slice::default());
            let result = if backwards { fill(&mut slice, entries.rev()) } else { fill(&mut slice, entries) };
            Ok((slice, result))
        });
        let (slice, result) = read.unwrap_or_else(|error| (Slice::default(), Err(error)));
        self.read_bytes += slice.entries.iter().map(|(_, value)| value.len() + 64).sum::<usize>();
        // A read that hangs keeps the database locked, until an error ends it.
        if result.as_ref().map_or_else(
            |error| error.kind() != ErrorKind::TimedOut,
            |()| self.read_bytes > REOPEN_AT && self.hung == 0,
        ) {
            self.close();
        }
        (slice, result)
    }

    fn close(&mut self) {
        let trees = (self.trees.take(), self.lent.take());
        (self.read_bytes, self.hung) = (0, 0);
        let _ = self.within(READ_LIMIT, || {
            drop(trees);
            Ok(())
        });
    }

    fn call<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&Trees) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.hung >= THREADS / 2 {
            return Err(io::Error::new(ErrorKind::TimedOut, "too many reads have hung"));
        }
        let trees = match self.lent.take().or_else(|| self.trees.clone()) {
            Some(trees) => trees,
            None => {
                let open = || {
                    let path = self.path.clone();
                    self.within(self.open_limit, move || Trees::open_without_compaction(&path))
                };
                let pauses = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(20);
                let opened = open.retry(pauses).sleep(std::thread::sleep).when(|it| it.kind() == ErrorKind::WouldBlock);
                self.trees.insert(opened.call()?).clone()
            }
        };
        let result = self.within(READ_LIMIT, move || Ok((call(&trees), trees))).and_then(|(result, trees)| {
            self.lent = Some(trees);
            result
        });
        match result.as_ref().map_err(io::Error::kind) {
            Ok(_) => {}
            Err(ErrorKind::TimedOut) => self.hung += 1,
            Err(_) => self.close(),
        }
        result
    }

    fn within<T: Send + 'static>(
        &self,
        limit: Duration,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = mpsc::channel();
        self.pool.spawn(move || {
            let _ = answer.send(catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(damaged("sled panicked"))));
        });
        answered.recv_timeout(limit).unwrap_or_else(|_| Err(io::Error::new(ErrorKind::TimedOut, "sled hangs on it")))
    }
}

impl Source for SalvageReader {
    fn get(&mut self, tree: Tree, key: &[u8]) -> io::Result<Option<Blob>> {
        if let Some(value) = self.unapplied.get(tree, key) {
            return Ok(value);
        }
        let key = key.to_vec();
        self.call(move |trees| trees.tree(tree).get(key))
    }
}
