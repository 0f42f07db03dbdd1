//! How a kernel tells the host of indices that it could not use.

use rankfold_kernels::local::train::expand::{NOT_ASCENDING, OUT_OF_RANGE};

use crate::backend::HostWords;
use crate::{Error, Result};

/// The word in which a queue's expansions of sparse buffers report indices that they cannot use.
pub(crate) struct IndexStatus(pub Box<dyn HostWords>);

impl IndexStatus {
    /// Reports a fault once.
    pub fn take(&self) -> Result<()> {
        let cause = match self.0.get(0) {
            0 => return Ok(()),
            NOT_ASCENDING => "do not ascend strictly",
            OUT_OF_RANGE => "lie past the end of the output",
            _ => "are fewer than its count",
        };
        self.0.set(0, 0);
        Err(Error::BadIndices { cause })
    }
}
