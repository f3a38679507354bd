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
pub(crate) enum Shelf {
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

    fn shelf(&self, shelf: Shelf) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(match shelf {
            Shelf::Code => "code",
            Shelf::Winners => "winners",
        }))
    }

    pub(crate) fn read(&self, shelf: Shelf, identity: &[&str]) -> Option<Vec<u8>> {
        read_checked(&self.shelf(shelf)?.join(digest(identity)))
    }

    /// Every whole entry of a shelf.
    pub(crate) fn read_all(&self, shelf: Shelf) -> Vec<Vec<u8>> {
        let entries = self.shelf(shelf).and_then(|folder| folder.read_dir().ok());
        entries.into_iter().flatten().flatten().filter_map(|entry| read_checked(&entry.path())).collect()
    }

    /// Writes by rename, so that other processes see a whole entry or none.
    pub(crate) fn write(&self, shelf: Shelf, identity: &[&str], body: &[u8]) {
        let Some(folder) = self.shelf(shelf) else { return };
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
