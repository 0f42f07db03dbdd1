//! Writing a result file whole or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A file that takes the place of `path` only once it is complete.
pub(super) struct Output {
    path: PathBuf,
}

impl Output {
    /// Fails now, before any work is done, if the file cannot be written. The trial draft does not
    /// stay, so work that is interrupted leaves nothing behind.
    pub fn prepare(path: &Path) -> Result<Self> {
        draft_for(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.into() })
    }

    pub fn commit(self, contents: &[u8]) -> Result<()> {
        let write = || -> Result<()> {
            let (mut draft, path) = draft_for(&self.path)?;
            draft.write_all(contents)?;
            draft.as_file().sync_all()?;
            Ok(draft.persist(path).map(drop).map_err(|error| error.error)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// A new file, and the path beside it that it is to replace.
fn draft_for(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    // Writes through a link, as opening the path would.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let mut builder = tempfile::Builder::new();
    if let Ok(existing) = fs::metadata(&path) {
        ensure!(existing.is_file(), "it is not a regular file");
        builder.permissions(existing.permissions());
    } else {
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let folder = path.parent().filter(|folder| folder.is_dir());
    Ok((builder.tempfile_in(folder.context("its folder does not exist")?)?, path))
}
