//! Reading and writing safetensors files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use rankfold::Element;

pub(super) fn read_file(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        // A device such as /dev/zero would be read for ever.
        let kind = fs::metadata(path)?.file_type();
        #[cfg(unix)]
        ensure!(!std::os::unix::fs::FileTypeExt::is_char_device(&kind), "it is a device");
        ensure!(!kind.is_dir(), "it is a folder");
        Ok(fs::read(path)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    SafeTensors::deserialize(bytes).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            anyhow!("it is truncated: it ends inside its header, after {} bytes", bytes.len())
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            anyhow!(
                "it is truncated or padded: its header does not add up to {} bytes",
                bytes.len()
            )
        }
        other => anyhow!("it is not a safetensors file: {other}"),
    })
}

pub(super) fn named<'a>(file: &SafeTensors<'a>, name: &str) -> Result<TensorView<'a>> {
    file.tensor(name).map_err(|_| anyhow!("it has no tensor named `{name}`"))
}

/// The data of a tensor, which need not be aligned in its file.
pub(super) fn elements<T: Element>(tensor: &TensorView<'_>) -> Vec<T> {
    tensor.data().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

/// A file of tensors that have one type and shape.
pub(super) fn serialize(
    dtype: Dtype,
    shape: &[usize],
    tensors: &[(&str, Vec<u8>)],
) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, bytes) in tensors {
        views.push((*name, TensorView::new(dtype, shape.to_vec(), bytes)?));
    }
    Ok(safetensors::serialize(views, None)?)
}
