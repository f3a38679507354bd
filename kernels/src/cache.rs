//! Compiled code and tuning results on disk. A damaged or read-only cache costs time and nothing else.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// A folder of entries, each named by a hash of all that it depends on, and led by a checksum line.
pub struct Cache {
    folder: Option<PathBuf>,
}

/// The kinds of entry.
#[derive(Clone, Copy)]
pub(crate) enum Section {
    Code,
    Winners,
}

pub(crate) fn digest<T: AsRef<[u8]>>(parts: &[T]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hex::encode(&hash.finalize()[..16])
}

fn read_checked(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (checksum, body) = file.split_at(file.iter().position(|&byte| byte == b'\n')?);
    (checksum == digest(&[&body[1..]]).as_bytes()).then(|| body[1..].to_vec())
}

impl Cache {
    /// A cache in `folder`; with `None`, one that keeps nothing.
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder }
    }

    /// Where the entries are kept.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    fn section(&self, section: Section) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(match section {
            Section::Code => "code",
            Section::Winners => "winners",
        }))
    }

    pub(crate) fn read(&self, section: Section, identity: &[&str]) -> Option<Vec<u8>> {
        read_checked(&self.section(section)?.join(digest(identity)))
    }

    /// Every whole entry of a section.
    pub(crate) fn read_all(&self, section: Section) -> Vec<Vec<u8>> {
        let entries = self.section(section).and_then(|folder| folder.read_dir().ok());
        entries.into_iter().flatten().flatten().filter_map(|entry| read_checked(&entry.path())).collect()
    }

    /// Writes by rename, so that other processes see a whole entry or none.
    pub(crate) fn write(&self, section: Section, identity: &[&str], body: &[u8]) {
        let Some(folder) = self.section(section) else { return };
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            writeln!(file, "{}", digest(&[body]))?;
            file.write_all(body)?;
            file.persist(folder.join(digest(identity)))?;
            Ok(())
        };
        if let Err(error) = write() {
            tracing::debug!(folder = %folder.display(), %error, "the kernel cache is not writable");
        }
    }
}
