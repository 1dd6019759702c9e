mod conversion;
mod fetching;
mod fixture;
mod mock_hub;
mod numerics;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hf_hub::HFClientBuilder;
use tempfile::TempDir;

use self::fixture::Files;
use self::mock_hub::MockHub;
use super::{Fetched, Fetcher, Progress};

/// Empty caches and a hub of their own.
struct Machine {
    root: TempDir,
    hub: MockHub,
    token: &'static str,
    progress: Arc<Mutex<Vec<Progress>>>,
}

impl Machine {
    fn new() -> Self {
        Self {
            root: TempDir::new().unwrap(),
            hub: MockHub::start(),
            token: mock_hub::TOKEN,
            progress: Arc::default(),
        }
    }

    fn with_repository(files: Files) -> Self {
        let machine = Self::new();
        machine.hub.state().files = files;
        machine
    }

    /// Puts the files in a folder called `Model`, and returns its SPEC.
    fn save(&self, files: &Files) -> String {
        fixture::save(files, &self.path("Model"));
        self.path("Model").display().to_string()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    /// An error comes as the command line shows it, with its causes.
    fn fetch(&self, spec: &str) -> Result<Fetched, String> {
        let progress = self.progress.clone();
        let fetcher = Fetcher {
            shelves: Some(self.path("shelves")),
            hub: HFClientBuilder::new().endpoint(&self.hub.url).token(self.token).cache_dir(self.path("hub")),
            report: Arc::new(move |step| progress.lock().unwrap().push(step)),
        };
        fetcher.fetch(spec).map_err(|error| {
            let causes =
                std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
        })
    }

    #[track_caller]
    fn refuses(&self, spec: &str, because: &str) {
        let error = self.fetch(spec).unwrap_err();
        assert!(error.contains(because), "{error:?} lacks {because:?}");
    }

    fn conversions(&self) -> usize {
        self.progress
            .lock()
            .unwrap()
            .iter()
            .filter(|step| matches!(step, Progress::Quantising { .. }))
            .count()
    }

    /// The name of every file under a folder, sorted.
    fn files_in(&self, folder: &str) -> Vec<String> {
        fn walk(path: &Path) -> Vec<String> {
            match path.read_dir() {
                Ok(entries) => entries.flat_map(|entry| walk(&entry.unwrap().path())).collect(),
                Err(_) => vec![path.file_name().unwrap().to_str().unwrap().into()],
            }
        }
        let mut names = walk(&self.path(folder));
        names.sort();
        names
    }
}
