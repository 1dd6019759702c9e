//! One revision of a Hugging Face repository, downloaded into the standard cache.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};

use super::{Progress, Report};
use crate::error::{Doing, Error};

/// How long a download may be silent. A mirror can need minutes to fetch a large file itself.
const STALL_LIMIT: Duration = Duration::from_secs(300);

pub(super) struct Repository {
    pub files: Vec<String>,
    /// The size of the model in its GGUF files, where the hub knows it.
    pub parameters: Option<u64>,
    remote: HFRepositorySync<RepoTypeModel>,
    /// Every file comes from this commit, so that an upload meanwhile cannot mix two models.
    commit: String,
    report: Report,
}

impl Repository {
    pub fn open(hub: HFClientBuilder, name: &str, report: &Report) -> Result<Self, Error> {
        let setting_up = || "cannot set up a client for the hub".to_owned();
        let http = reqwest::Client::builder().user_agent("antiphon").read_timeout(STALL_LIMIT);
        let client = hub.client(http.build().doing(setting_up)?).build_sync().doing(setting_up)?;
        let (owner, name) = hf_hub::split_id(name);
        let remote = client.model(owner, name);
        let info = explained(remote.info().send(), "cannot look it up on the hub")?;
        let files = info.siblings.into_iter().flatten().map(|sibling| sibling.rfilename);
        Ok(Self {
            files: files.filter(|file| stays_inside(file)).collect(),
            parameters: info.gguf.and_then(|gguf| gguf["total"].as_u64()),
            remote,
            commit: info.sha.ok_or_else(|| Error::new("the hub names no commit for it"))?,
            report: report.clone(),
        })
    }

    /// Downloads those of `files` that the cache lacks, and returns the folder that holds them all.
    pub fn download(&self, files: &[String]) -> Result<PathBuf, Error> {
        let mut folder = PathBuf::new();
        for file in files {
            let watcher = Watcher { file: file.clone(), report: self.report.clone() };
            let request = self.remote.download_file().filename(file).revision(&self.commit).progress(watcher);
            let path = explained(request.send(), &format!("cannot download {file}"))?;
            folder = path
                .ancestors()
                .take(Path::new(file).components().count() + 1)
                .last()
                .unwrap_or(&path)
                .into();
        }
        std::path::absolute(&folder).doing(|| format!("cannot find {}", folder.display()))
    }
}

fn stays_inside(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The hub answers alike for a repository that is missing, private or gated.
fn explained<T>(result: Result<T, HFError>, what: &str) -> Result<T, Error> {
    let advice = match result {
        // The wrapper only repeats its source.
        Err(HFError::Request { source, .. }) => return Err(source).doing(|| what.into()),
        Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }) => {
            " (check the name; a private or gated model needs HF_TOKEN or `hf auth login`)"
        }
        _ => "",
    };
    result.doing(|| format!("{what}{advice}"))
}

struct Watcher {
    file: String,
    report: Report,
}

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        (self.report)(Progress::Downloading { file: self.file.clone(), done, total });
    }
}
