//! Every download from the Hub: verified, retried, resumed, and safe between processes.
//!
//! hf-hub keeps the cache's layout, but stores whatever a server answers, starts a cut file again, and gives up on another process's lock.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::{FileMetadataInfo, RepoTreeEntry, RepoType};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, HFResult};
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::http::Hub;
use crate::Progress;

/// The pauses before each further try. hf-hub repeats each request too.
pub(super) const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// A cached file up to this size is hashed at every use, and a larger one when it arrives.
const ALWAYS_HASHED: u64 = 32 << 20;

/// A model or a dataset, at one revision.
pub(super) struct Repository<T: RepoType> {
    remote: HFRepositorySync<T>,
    revision: String,
    /// Its folder in the cache.
    folder: PathBuf,
    /// What the revision means on the Hub today.
    commit: OnceLock<String>,
    /// Whether the cache stands in for a Hub that failed the first request.
    is_down: OnceLock<bool>,
}

struct Download(String, Progress);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().fold((0, 0), |(done, total), file| (done + file.bytes_completed, total + file.total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        (self.1)(&self.0, done, total);
    }
}

pub(super) fn is_set_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Whether the same request may succeed later.
fn is_transient(error: &HFError) -> bool {
    match error {
        HFError::Http { context } => context.status.is_server_error(),
        HFError::Request { .. }
        | HFError::RateLimited { .. }
        | HFError::CacheLockTimeout { .. }
        | HFError::Xet { .. }
        | HFError::Other(_) => true,
        _ => false,
    }
}

fn retried<R>(mut attempt: impl FnMut() -> HFResult<R>) -> HFResult<R> {
    for pause in PAUSES {
        match attempt() {
            Err(error) if is_transient(&error) => std::thread::sleep(pause),
            done => return done,
        }
    }
    attempt()
}

pub(super) fn digest<D: Digest>(prefix: &str, path: &Path) -> io::Result<String> {
    let (mut hash, mut file, mut buffer) = (D::new_with_prefix(prefix), File::open(path)?, vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex::encode(hash.finalize()))
}

/// Whether a cached file has the hash that its blob is named by: SHA-256 in large-file storage, and else git's SHA-1,
/// or a mirror's plain one. `None` if the name is no hash.
fn has_its_hash(path: &Path) -> io::Result<Option<bool>> {
    let blob = path.canonicalize()?;
    let name = blob.file_name().and_then(|name| name.to_str()).filter(|name| hex::decode(name).is_ok());
    let git = format!("blob {}\0", blob.metadata()?.len());
    Ok(match name {
        Some(name) if name.len() == 64 => Some(digest::<Sha256>("", &blob)? == name),
        Some(name) if name.len() == 40 => {
            Some(digest::<Sha1>(&git, &blob)? == name || digest::<Sha1>("", &blob)? == name)
        }
        _ => None,
    })
}

fn discard(path: &Path) -> io::Result<()> {
    fs::remove_file(path.canonicalize()?)?;
    if path.is_symlink() { fs::remove_file(path) } else { Ok(()) }
}

impl<T: RepoType> Repository<T> {
    pub(super) fn new(kind: T, id: &str, revision: Option<&str>) -> HFResult<Self> {
        let (owner, name) = hf_hub::split_id(id);
        let folder = hf_hub::resolve_cache_dir().join(format!("{}--{}", kind.plural(), id.replace('/', "--")));
        let remote = HFClientSync::new()?.repository(kind, owner, name);
        let revision = revision.unwrap_or("main").into();
        Ok(Self { remote, revision, folder, commit: OnceLock::new(), is_down: OnceLock::new() })
    }

    /// Whether only the cache is read.
    pub(super) fn is_offline(&self) -> bool {
        is_set_offline() || self.is_down.get() == Some(&true)
    }

    fn snapshot(&self) -> HFResult<PathBuf> {
        self.remote.snapshot_download().revision(self.revision.clone()).local_files_only(true).send()
    }

    /// Only the first answer counts, so that no file goes missing from a download that is under way.
    fn heard<R>(&self, answer: &HFResult<R>) {
        self.is_down.get_or_init(|| {
            let failure = answer.as_ref().err().filter(|error| is_transient(error) && self.snapshot().is_ok());
            let name = self.remote.repo_path();
            failure
                .inspect(|error| tracing::warn!("the Hub does not answer ({error}); using the cached {name}"))
                .is_some()
        });
    }

    /// Waits for other processes that fetch from it. A cache that cannot be written needs no lock.
    fn lock(&self) -> Option<File> {
        let folder = self.folder.with_file_name(".locks").join(self.folder.file_name()?);
        fs::create_dir_all(&folder).ok()?;
        let file = File::options().append(true).create(true).open(folder.join("dflash-flow.lock")).ok()?;
        file.lock().ok().map(|()| file)
    }

    /// A file of the cache, unless it is damaged. Then it is deleted if it can be fetched again.
    fn cached(&self, file: &str) -> HFResult<Option<PathBuf>> {
        let request = self.remote.download_file().filename(file).revision(self.revision.clone());
        let Ok(path) = request.local_files_only(true).send() else { return Ok(None) };
        if path.metadata()?.len() > ALWAYS_HASHED || has_its_hash(&path)? != Some(false) {
            return Ok(Some(path));
        }
        if self.is_offline() {
            return Err(HFError::Other(format!("the cached {} is damaged", path.display())));
        }
        Ok(discard(&path).map(|()| None)?)
    }

    fn has_cut_file(&self) -> bool {
        let blobs = self.folder.join("blobs").read_dir().into_iter().flatten().flatten();
        blobs.into_iter().any(|blob| blob.path().extension().is_some_and(|extension| extension == "incomplete"))
    }

    /// Fetches the rest of a download that was cut, also one of Python's. The whole is checked like any other.
    fn resume(&self, file: &str, found: &FileMetadataInfo, progress: &Progress) -> HFResult<()> {
        let blob = self.folder.join("blobs").join(&found.etag);
        let partial = blob.with_added_extension("incomplete");
        let mut done = partial.metadata().map_or(0, |partial| partial.len());
        // Python holds this lock while it writes the file.
        let lock = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let lock = File::options().append(true).create(true).open(lock.join(format!("{}.lock", found.etag)));
        if done == 0
            || done >= found.file_size
            || hex::decode(&found.etag).is_err()
            || !lock.as_ref().is_ok_and(|lock| lock.try_lock().is_ok())
        {
            return Ok(());
        }
        let failed =
            |error: &dyn std::fmt::Display| HFError::Other(format!("the rest of {file} did not arrive: {error}"));
        let hub = Hub::new(READ_TIMEOUT).map_err(|error| failed(&error))?;
        let mut url = reqwest::Url::parse(&format!(
            "{}/{}{}/resolve",
            hub.endpoint,
            self.remote.repo_type().url_prefix(),
            self.remote.repo_path()
        ))
        .map_err(|error| failed(&error))?;
        url.path_segments_mut()
            .into_iter()
            .for_each(|mut path| _ = path.push(&found.commit_hash).extend(file.split('/')));
        let request = hub.request(Method::GET, url.as_str()).header(RANGE, format!("bytes={done}-"));
        let mut rest = request.send().map_err(|error| failed(&error.without_url()))?;
        if rest.status().is_server_error() || rest.status() == StatusCode::TOO_MANY_REQUESTS {
            return Err(failed(&rest.status()));
        } else if rest.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(());
        }
        let mut out = File::options().append(true).open(&partial)?;
        while done < found.file_size {
            match io::copy(&mut rest.by_ref().take(1 << 20), &mut out).map_err(|error| failed(&error))? {
                0 => return Err(failed(&"the connection was closed")),
                count => done += count,
            }
            progress(&format!("downloading {file}"), done, found.file_size);
        }
        Ok(fs::rename(partial, blob)?)
    }

    /// The path of a file, fetched if need be; `None` if there is no such file.
    pub(super) fn fetch(&self, file: &str, progress: &Progress) -> HFResult<Option<PathBuf>> {
        let metadata = || self.remote.get_file_metadata().filepath(file).revision(&self.revision).send();
        if !self.is_offline() && self.commit.get().is_none() {
            let answer = metadata();
            self.heard(&answer);
            if let Ok(found) = answer {
                self.commit.get_or_init(|| found.commit_hash);
            }
        }
        if self.is_offline() {
            return self.cached(file);
        }
        let _lock = self.lock();
        // Asking again would replace the file's link, perhaps just as another process opens it.
        let cached = self.cached(file)?;
        let snapshot = self.commit.get().map(|commit| self.folder.join("snapshots").join(commit));
        if snapshot.zip(cached.as_ref()).is_some_and(|(snapshot, path)| path.starts_with(snapshot)) {
            return Ok(cached);
        }
        let verified = cached.and_then(|path| path.canonicalize().ok());
        let download = || {
            if let Some(found) = self.has_cut_file().then(metadata).and_then(Result::ok) {
                self.resume(file, &found, progress)?;
            }
            let request = self.remote.download_file().filename(file).revision(self.revision.clone());
            let path = request.progress(Download(format!("downloading {file}"), progress.clone())).send()?;
            if Some(path.canonicalize()?) == verified {
                return Ok(path);
            }
            let size = path.metadata()?.len();
            let has_its_size = || metadata().map_or(true, |found| [0, size].contains(&found.file_size));
            if has_its_hash(&path)?.unwrap_or_else(has_its_size) {
                return Ok(path);
            }
            discard(&path)?;
            Err(HFError::Other(format!("the {size} bytes that arrived are not {file}")))
        };
        match retried(download) {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            fetched => fetched.map(Some),
        }
    }

    /// The names of all its files. They are noted in the cache, where an unfinished download would otherwise look whole.
    pub(super) fn files(&self) -> HFResult<Vec<String>> {
        let noted = self.folder.join(format!("files-{}.json", self.revision.replace('/', "--")));
        if !self.is_offline() {
            let list = || self.remote.list_tree().revision(self.revision.clone()).recursive(true).send();
            let answer = if self.snapshot().is_ok() { list() } else { retried(list) };
            self.heard(&answer);
            if !self.is_offline() {
                let file = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
                let files: Vec<_> = answer?.into_iter().filter_map(file).collect();
                let note = || {
                    fs::create_dir_all(&self.folder)?;
                    let file = tempfile::NamedTempFile::new_in(&self.folder)?;
                    serde_json::to_writer(&file, &files)?;
                    io::Result::Ok(file.persist(&noted)?)
                };
                // A cache that cannot be written has no unfinished download of ours.
                let _ = note();
                return Ok(files);
            }
        }
        if let Ok(text) = fs::read(noted) {
            return Ok(serde_json::from_slice(&text)?);
        }
        let snapshot = self.snapshot()?;
        let paths = walkdir::WalkDir::new(&snapshot).into_iter().flatten().map(walkdir::DirEntry::into_path);
        Ok(paths.filter_map(|path| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.into())).collect())
    }
}
