//! Sockets: accepts connections, bounds how long they may stall, and winds them down in order.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// This also ends idle connections, so it outlasts the 90 seconds for which client pools keep one.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long running replies may go on once the server has been told to stop.
const GRACE: Duration = Duration::from_secs(3);
/// How long interrupted replies then have to deliver their error.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Serves until `stop` resolves, and returns once every connection is closed.
///
/// Cancelling `interrupt` must make running replies end with an error.
pub(crate) async fn serve(
    mut listener: TcpListener,
    router: Router,
    stop: impl Future<Output = ()>,
    interrupt: &CancellationToken,
) {
    let closing = CancellationToken::new();
    let mut connections = JoinSet::new();
    let mut stop = pin!(stop);
    loop {
        tokio::select! {
            // Unlike the socket's own `accept`, axum's waits out errors such as a lack of descriptors.
            (socket, _) = Listener::accept(&mut listener) => {
                connections.spawn(converse(socket, router.clone(), closing.clone()));
            }
            Some(_) = connections.join_next() => {}
            () = &mut stop => break,
        }
    }
    drop(listener);
    closing.cancel();
    drain(&mut connections, GRACE).await;
    interrupt.cancel();
    drain(&mut connections, LAST_WORDS).await;
    connections.shutdown().await;
}

async fn drain(connections: &mut JoinSet<()>, patience: Duration) {
    let _ = timeout(patience, async { while connections.join_next().await.is_some() {} }).await;
}

/// hyper drops the handler or the response body as soon as the peer closes, which cancels the work.
async fn converse(socket: TcpStream, router: Router, closing: CancellationToken) {
    // Events are small, and each must leave at once. This fails only on a socket that is already dead.
    let _ = socket.set_nodelay(true);
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router))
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
