//! The least that a publish can cost on this stack: one shared sled flush, and then a confirmed send. It checks nothing
//! and recovers nothing. The benchmark's own program serves it, so it is built just as the gateway is.

use std::{
    env,
    io::{self, BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use axum::{Router, http::StatusCode};
use bytes::Bytes;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rustix::process::Pid;
use tempfile::TempDir;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use crate::{publishing::confirmed, support::Amqp};

/// The first argument of a process that is to serve the floor. The broker's URL and a folder follow.
pub const COMMAND: &str = "serve-floor";

pub struct Floor {
    pub address: String,
    child: Child,
    _folder: TempDir,
}

struct Write {
    body: Bytes,
    flushed: oneshot::Sender<()>,
}

impl Floor {
    /// `wrapper` is a command to run it under, or is empty.
    pub fn start(url: &str, wrapper: &[&str]) -> Self {
        let (program, folder) = (env::current_exe().unwrap(), TempDir::new().unwrap());
        let own = [program.to_str().unwrap(), COMMAND, url, folder.path().to_str().unwrap()];
        // If sled finds the program `sync`, it syncs every file system of the host.
        let words = [wrapper, &["env", "PATH=/dev/null"], &own].concat();
        let mut child =
            Command::new(words[0]).args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("it has not started").unwrap();
        Self { address, child, _folder: folder }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        // This closes its standard input first.
        let _ = self.child.wait();
    }
}

/// Each flush stores the bodies that have come since the last one, as one value. sled has the journal's settings.
fn keep_flushing(folder: &Path, mut inbox: mpsc::UnboundedReceiver<Write>) {
    let settings = sled::Config { target_heap_file_fill_ratio: 0.0, ..sled::Config::new() };
    let settings = settings.path(folder).flush_every_ms(None).cache_capacity_bytes(8 << 20).zstd_compression_level(-7);
    let database: sled::Db<64> = settings.open().unwrap();
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(move || {
        let (mut writes, mut flushes) = (Vec::new(), 0_u64);
        while inbox.blocking_recv_many(&mut writes, usize::MAX) > 0 {
            flushes += 1;
            // The count changes the value, without which sled would flush nothing.
            let count = flushes.to_be_bytes();
            let parts: Vec<&[u8]> = writes.iter().map(|write| &*write.body).chain([&count[..]]).collect();
            database.insert("bodies", parts.concat()).unwrap();
            database.flush().unwrap();
            writes.drain(..).for_each(|write| _ = write.flushed.send(()));
        }
    });
}

/// Prints its address, and serves until its standard input ends.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(url: &str, folder: String) {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    let (journal, inbox) = mpsc::unbounded_channel();
    thread::spawn(move || keep_flushing(Path::new(&folder), inbox));
    let (journal, amqp): &'static _ = Box::leak(Box::new((journal, Amqp::to(url).await)));
    let router = Router::new().fallback(async |body: Bytes| {
        let (flushed, is_flushed) = oneshot::channel();
        journal.send(Write { body: body.clone(), flushed }).unwrap();
        is_flushed.await.unwrap();
        confirmed(&amqp.channel, body).await;
        (StatusCode::CREATED, "{}")
    });
    let (service, listener) =
        (TowerToHyperService::new(router.with_state(())), TcpListener::bind("127.0.0.1:0").await.unwrap());
    println!("{}", listener.local_addr().unwrap());
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()));
    }
}
