//! Sockets: accepts a bounded number of connections, bounds how long they may stall, and winds them down
//! in order.

mod patient;

use std::pin::pin;
use std::time::Duration;

use antiphon_protocol::ApiError;
use axum::serve::Listener;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::patient::Patient;
use crate::Server;

/// How many connections a server keeps open unless it is told otherwise.
pub const MAX_CONNECTIONS: usize = 10_000;
/// How many connections past the limit are told so at once. Any more wait in the listener's backlog.
const MAX_REFUSING: usize = 128;
/// How long one of those has to send its request and read the answer.
const REFUSING_TIMEOUT: Duration = Duration::from_secs(2);
/// The most that a connection buffers in either direction, and so the limit of a request's headers.
const MAX_BUFFER: usize = 64 << 10;
/// This also ends idle connections, so it outlasts the 90 seconds for which client pools keep one.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a caller may leave a full socket unread. Its request holds a place on a model meanwhile.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long running replies may go on once the server has been told to stop.
const GRACE: Duration = Duration::from_secs(3);
/// How long interrupted replies then have to deliver their error.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Marks the requests on a connection that came when the server was at this limit.
#[derive(Clone, Copy)]
pub(crate) struct Crowded(usize);

impl From<Crowded> for ApiError {
    fn from(Crowded(limit): Crowded) -> Self {
        let message = format!("The server is at its limit of {limit} open connections");
        Self::overloaded(message).with_code("too_many_connections")
    }
}

/// Serves until `stop` resolves, and returns once every connection is closed.
///
/// Cancelling the server's `interrupt` must make running replies end with an error.
pub(crate) async fn serve(
    mut listener: TcpListener,
    router: Router,
    stop: impl Future<Output = ()>,
    server: &Server,
) {
    let crowded = router.clone().layer(Extension(Crowded(server.max_connections)));
    let closing = CancellationToken::new();
    let (mut connections, mut refusing) = (JoinSet::new(), JoinSet::new());
    let mut stop = pin!(stop);
    loop {
        server.metrics.connections.set(connections.len() as i64);
        tokio::select! {
            // Places are freed before they are counted.
            biased;
            () = &mut stop => break,
            Some(_) = connections.join_next() => {}
            Some(_) = refusing.join_next() => {}
            // Unlike the socket's own `accept`, axum's waits out errors such as a lack of descriptors.
            (socket, _) = Listener::accept(&mut listener), if refusing.len() < MAX_REFUSING => {
                if connections.len() < server.max_connections {
                    connections.spawn(converse(socket, router.clone(), closing.clone(), true));
                } else {
                    let refusal = converse(socket, crowded.clone(), closing.clone(), false);
                    refusing.spawn(timeout(REFUSING_TIMEOUT, refusal));
                }
            }
        }
    }
    drop((listener, refusing));
    closing.cancel();
    drain(&mut connections, GRACE).await;
    server.interrupt.cancel();
    drain(&mut connections, LAST_WORDS).await;
    connections.shutdown().await;
}

async fn drain(connections: &mut JoinSet<()>, patience: Duration) {
    let _ = timeout(patience, async { while connections.join_next().await.is_some() {} }).await;
}

/// hyper drops the handler or the response body as soon as the peer closes, which cancels the work.
async fn converse(socket: TcpStream, router: Router, closing: CancellationToken, keep_alive: bool) {
    // Events are small, and each must leave at once. This fails only on a socket that is already dead.
    let _ = socket.set_nodelay(true);
    let socket = TokioIo::new(Patient::new(socket, WRITE_TIMEOUT));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_BUFFER)
            .keep_alive(keep_alive)
            .serve_connection(socket, TowerToHyperService::new(router))
    );
    let outcome = match closing.run_until_cancelled(connection.as_mut()).await {
        Some(outcome) => outcome,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!("connection ended: {error}");
    }
}
