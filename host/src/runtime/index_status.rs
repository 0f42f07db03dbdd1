//! How a kernel tells the host of indices that it could not use.

use rankfold_kernels::local::train::expand::{NOT_ASCENDING, OUT_OF_RANGE};
use rankfold_kernels::norm::fusions::BAD_INDEX;

use crate::backend::HostWords;
use crate::{Error, Result};

/// The word in which a queue's expansions of sparse buffers, and its sums of experts' rows, report
/// indices that they cannot use.
pub(crate) struct IndexStatus(pub Box<dyn HostWords>);

impl IndexStatus {
    /// Reports a fault once.
    pub fn take(&self) -> Result<()> {
        let error = match self.0.get(0) {
            0 => return Ok(()),
            report @ BAD_INDEX.. => Error::BadExpertIndex { entry: (report - BAD_INDEX) as usize },
            NOT_ASCENDING => Error::BadIndices { cause: "do not ascend strictly" },
            OUT_OF_RANGE => Error::BadIndices { cause: "lie past the end of the output" },
            _ => Error::BadIndices { cause: "are fewer than its count" },
        };
        self.0.set(0, 0);
        Err(error)
    }
}
