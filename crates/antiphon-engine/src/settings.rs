//! What an operator can set, and the defaults that fit the machine.

use std::path::PathBuf;

use crate::Error;
use crate::scheduler::MAX_OUTPUTS;

const MIB: u64 = 1 << 20;
/// llama.cpp cuts a pass down to the context, so the context must hold the largest pass.
const MIN_CONTEXT: usize = crate::scheduler::MAX_PASS;
/// ggml's own limit.
const MAX_THREADS: usize = 512;

/// How to run a model. Whatever is `None` is fitted to the machine and the model.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The window in tokens. Running requests and cached prefixes share a pool of this size.
    pub context: Option<usize>,
    /// Threads for tensor work.
    pub threads: Option<usize>,
    /// Jinja source to use in place of the model's own chat template.
    pub chat_template: Option<String>,
    /// The temperature of a request that gives none.
    pub temperature: Option<f32>,
    /// The `top_p` of a request that gives none.
    pub top_p: Option<f32>,
    /// The `top_k` of a request that gives none; 0 keeps every token.
    pub top_k: Option<usize>,
    /// How many requests run at once.
    pub parallel: usize,
    /// How many more may wait.
    pub queue: usize,
    /// Memory for prefixes that no longer fit the pool; 0 keeps none.
    pub ram_cache_mib: Option<u64>,
    /// Where marked prefixes outlive the process. `None` writes nothing.
    pub disk_cache: Option<PathBuf>,
    /// The most that the files in `disk_cache` may take.
    pub disk_cache_mib: u64,
    /// Whether to guess tokens from the prompt and verify several in one pass.
    pub drafts: bool,
    /// Whether to use our CPU kernels in place of ggml's. It holds for the whole process.
    pub kernels: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            context: None,
            threads: None,
            chat_template: None,
            temperature: None,
            top_p: None,
            top_k: None,
            parallel: 8,
            queue: 256,
            ram_cache_mib: None,
            disk_cache: None,
            disk_cache_mib: 4096,
            drafts: true,
            kernels: true,
        }
    }
}

impl Settings {
    /// Refuses settings that are out of range. Loading a model does this too.
    pub fn check(&self) -> Result<(), Error> {
        let within = |value: Option<f32>, most| value.is_none_or(|value| (0.0..=most).contains(&value));
        let fault = if self.context.is_some_and(|context| context < MIN_CONTEXT) {
            format!("context must be at least {MIN_CONTEXT} tokens")
        } else if self.threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            format!("threads must be from 1 to {MAX_THREADS}")
        } else if !(1..=MAX_OUTPUTS).contains(&self.parallel) {
            format!("parallel must be from 1 to {MAX_OUTPUTS}")
        } else if !within(self.temperature, 2.0) {
            "temperature must be from 0 to 2".to_owned()
        } else if !within(self.top_p, 1.0) {
            "top_p must be from 0 to 1".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(fault))
    }

    pub(crate) fn threads(&self) -> usize {
        // Two threads on one core only get in each other's way, and a container may allow fewer still.
        self.threads.unwrap_or_else(|| num_cpus::get_physical().min(num_cpus::get()))
    }

    pub(crate) fn ram_cache_bytes(&self, memory: u64) -> u64 {
        self.ram_cache_mib.map_or((memory / 8).min(8192 * MIB), |mib| mib.saturating_mul(MIB))
    }

    pub(crate) fn disk_cache_bytes(&self) -> u64 {
        self.disk_cache_mib.saturating_mul(MIB)
    }
}

/// The largest window whose KV pool fits in `budget` bytes, within what the model was trained on.
pub(crate) fn fitting_context(trained: usize, bytes_per_token: u64, budget: u64) -> usize {
    const SMALLEST: u64 = 2048;
    // The pool is allocated whole at start-up, so a larger one has to be asked for.
    const LARGEST: u64 = 65_536;
    let fits = (budget / bytes_per_token.max(1)).clamp(SMALLEST, LARGEST);
    trained.min(fits as usize / 1024 * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_context_fits_memory_and_training() {
        let per_token = 192 << 10;
        assert_eq!(fitting_context(8192, per_token, 2400 * MIB), 8192);
        assert_eq!(fitting_context(131_072, per_token, 2400 * MIB), 12_288);
        assert_eq!(fitting_context(131_072, per_token, 0), 2048);
        assert_eq!(fitting_context(1 << 20, 0, 2400 * MIB), 65_536);
        assert_eq!(fitting_context(512, per_token, 0), 512);
    }
}
