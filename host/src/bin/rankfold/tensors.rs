//! Reading and writing safetensors files.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use rankfold::Number;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const NOT_SAFETENSORS: &str = "it is not a safetensors file. Save PyTorch's or NumPy's tensors with \
    safetensors' `save_file`, and replace a Git LFS pointer by its file with `git lfs pull`";

/// Some tensors of a file.
pub(super) struct Tensors {
    header: Metadata,
    data: Vec<(&'static str, Vec<u8>)>,
}

/// A tensor to write.
pub(super) struct Named {
    pub name: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensors {
    /// Reads those of `names` that the file has, and no other tensor's data.
    pub fn read(path: &Path, names: &[&'static str]) -> Result<Self> {
        let file = open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::from_file(&file, names).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn named(&self, name: &str) -> Result<TensorView<'_>> {
        let data = self.data.iter().find(|(each, _)| *each == name);
        let (info, (_, data)) = self
            .header
            .info(name)
            .zip(data)
            .with_context(|| format!("it has no tensor named `{name}`"))?;
        Ok(TensorView::new(info.dtype, info.shape.clone(), data)?)
    }

    fn from_file(file: &File, names: &[&'static str]) -> Result<Self> {
        const INSIDE_HEADER: &str = "it is truncated: it ends inside its header";
        let length = take(file, 8)?.try_into().map_err(|_| anyhow!(INSIDE_HEADER))?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, NOT_SAFETENSORS);
        let text = take(file, length as usize)?;
        ensure!(text.len() as u64 == length, INSIDE_HEADER);
        let header: Metadata = serde_json::from_slice(&text).context(NOT_SAFETENSORS)?;

        let place = |&name: &&'static str| Some((header.info(name)?.data_offsets, name));
        let mut places: Vec<_> = names.iter().filter_map(place).collect();
        places.sort_unstable();
        let (mut data, mut position) = (Vec::new(), 0);
        for ((start, end), name) in places {
            position += skip(file, (start as u64).saturating_sub(position))?;
            position += data.push_mut((name, take(file, end - start)?)).1.len() as u64;
        }
        let expected = header.data_len() as u64;
        position += skip(file, expected.saturating_add(1) - position)?;
        ensure!(
            position == expected,
            "it is truncated or padded: its header lists {expected} bytes of data"
        );
        Ok(Self { header, data })
    }
}

/// The data of a tensor, which need not be aligned.
pub(super) fn elements<T: Number>(tensor: &TensorView<'_>) -> Vec<T> {
    tensor.data().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

pub(super) fn serialize(tensors: &[Named]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for Named { name, dtype, shape, bytes } in tensors {
        views.push((*name, TensorView::new(*dtype, shape.clone(), bytes)?));
    }
    Ok(safetensors::serialize(views, None)?)
}

fn open(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    let kind = file.metadata()?.file_type();
    ensure!(!kind.is_char_device(), "it is a device");
    ensure!(!kind.is_dir(), "it is a folder");
    Ok(file)
}

/// The next `bytes`, or as many as there are. Memory grows with what the file holds, and not with
/// what its header claims.
fn take(file: &File, bytes: usize) -> io::Result<Vec<u8>> {
    let mut taken = Vec::with_capacity(bytes.min(file.metadata()?.len() as usize));
    file.take(bytes as u64).read_to_end(&mut taken).map(|_| taken)
}

/// Moves on by `bytes`, or to the end, and returns how far that was. A pipe cannot seek.
fn skip(mut file: &File, bytes: u64) -> io::Result<u64> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return io::copy(&mut file.take(bytes), &mut io::sink());
    }
    let bytes = bytes.min(metadata.len().saturating_sub(file.stream_position()?));
    file.seek_relative(bytes as i64).map(|()| bytes)
}
