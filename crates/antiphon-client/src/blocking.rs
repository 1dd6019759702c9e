//! The same client, for programs without an async runtime.
//!
//! ```no_run
//! use antiphon_client::Client;
//! use antiphon_client::blocking::wait;
//!
//! let model = Client::from_env()?.model("claude-sonnet-5-6");
//! println!("{}", wait(model.ask("Why is the sky blue?"))?);
//!
//! let mut reply = wait(model.ask("Tell a story").stream())?;
//! while let Some(text) = wait(reply.next_text())? {
//!     print!("{text}");
//! }
//! # Ok::<(), antiphon_client::Error>(())
//! ```

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

/// Its one thread looks after pooled connections between calls.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("antiphon-client").enable_all();
    builder.build().expect("the system can start a thread")
});

/// Runs a call, or anything else that this crate awaits, to its end. Any thread may do so.
///
/// # Panics
/// Inside an async task, where `.await` is the way.
pub fn wait<F: IntoFuture>(work: F) -> F::Output {
    RUNTIME.block_on(work.into_future())
}
