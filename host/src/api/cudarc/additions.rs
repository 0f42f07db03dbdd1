//! NCCL's calls that `cudarc::nccl` lacks. They lend their buffers as [the others](super::collectives)
//! do.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::stream::NOTHING;
use super::{Comm, NcclError, NcclStatus, NcclType};
use crate::raw::{self, Factor, Parts};
use crate::runtime::bits_of;
use crate::{Error, Number};

impl Comm {
    /// See [`Communicator::all_to_all`](crate::Communicator::all_to_all). `sendbuff` sets the length.
    pub fn all_to_all<T: NcclType>(
        &self,
        sendbuff: &impl DevicePtr<T>,
        recvbuff: &mut impl DevicePtrMut<T>,
    ) -> Result<NcclStatus, NcclError> {
        let (len, world) = (sendbuff.len(), self.world_size());
        let part_len =
            len.checked_div(world).filter(|_| len.is_multiple_of(world)).ok_or_else(|| {
                Error::invalid(
                    "sendbuff",
                    format!("{len} values long"),
                    format!("equal parts for {world} ranks"),
                )
            })?;
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: both are lent for `len` elements.
        self.enqueue(move |comm| unsafe {
            raw::all_to_all(comm, input, output, part_len, T::DATA_TYPE)
        })
    }

    /// See [`Communicator::all_to_all_uneven`](crate::Communicator::all_to_all_uneven). Each buffer comes
    /// with the counts and the offsets of its parts.
    pub fn all_to_all_uneven<T: NcclType>(
        &self,
        (sendbuff, send_counts, send_offsets): (&impl DevicePtr<T>, &[usize], &[usize]),
        (recvbuff, recv_counts, recv_offsets): (&mut impl DevicePtrMut<T>, &[usize], &[usize]),
    ) -> Result<NcclStatus, NcclError> {
        let end = |counts: &[usize], offsets: &[usize]| {
            let parts = counts.iter().zip(offsets).filter(|&(&count, _)| count > 0);
            parts.map(|(count, &offset)| count.saturating_add(offset)).max().unwrap_or(0)
        };
        let (input, _read) =
            self.stream.read("sendbuff", sendbuff, end(send_counts, send_offsets))?;
        let (output, _written) =
            self.stream.write("recvbuff", recvbuff, end(recv_counts, recv_offsets))?;
        let lists = [send_counts, send_offsets, recv_counts, recv_offsets].map(<[_]>::to_vec);
        self.enqueue(move |comm| {
            let parts = |address, first: usize| Parts {
                address,
                counts: &lists[first],
                offsets: &lists[first + 1],
            };
            // SAFETY: each is lent up to the end of its last part.
            unsafe { raw::all_to_all_uneven(comm, parts(input, 0), parts(output, 2), T::DATA_TYPE) }
        })
    }

    /// Gives the `recvbuff` of rank `root` what [`all_gather`](Self::all_gather) would. The other ranks'
    /// is ignored.
    pub fn gather<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: Option<&mut R>,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, root) = (sendbuff.len(), self.rank_named("root", root)?);
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) =
            self.write_on_root(recvbuff, len.saturating_mul(self.world_size()), root)?;
        // SAFETY: the input is lent for `len` elements, and the root's output for as many of each rank.
        self.enqueue(move |comm| unsafe {
            raw::gather(comm, input, output, len, T::DATA_TYPE, root)
        })
    }

    /// Gives each rank its part, as long as `recvbuff`, of the `sendbuff` of rank `root`. The other
    /// ranks' is ignored.
    pub fn scatter<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: Option<&S>,
        recvbuff: &mut R,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, root) = (recvbuff.len(), self.rank_named("root", root)?);
        let (input, _read) = match sendbuff {
            _ if self.rank() != root => NOTHING,
            Some(sendbuff) => {
                self.stream.read("sendbuff", sendbuff, len.saturating_mul(self.world_size()))?
            }
            None => return Err(Error::invalid("sendbuff", "None", "a buffer on the root").into()),
        };
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: the output is lent for `len` elements, and the root's input for as many of each rank.
        self.enqueue(move |comm| unsafe {
            raw::scatter(comm, input, output, len, T::DATA_TYPE, root)
        })
    }

    /// See [`Communicator::all_reduce_premultiplied`](crate::Communicator::all_reduce_premultiplied).
    pub fn all_reduce_premultiplied<T: Number>(
        &self,
        sendbuff: &impl DevicePtr<T>,
        recvbuff: &mut impl DevicePtrMut<T>,
        factor: T,
    ) -> Result<NcclStatus, NcclError> {
        let (len, factor) = (sendbuff.len(), Factor::Bits(bits_of(factor)));
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: both are lent for `len` elements.
        self.enqueue(move |comm| unsafe {
            raw::all_reduce_premultiplied(comm, input, output, len, T::DATA_TYPE, factor)
        })
    }

    /// The same for [`reduce_scatter`](Self::reduce_scatter).
    pub fn reduce_scatter_premultiplied<T: Number>(
        &self,
        sendbuff: &impl DevicePtr<T>,
        recvbuff: &mut impl DevicePtrMut<T>,
        factor: T,
    ) -> Result<NcclStatus, NcclError> {
        let (len, factor) = (recvbuff.len(), Factor::Bits(bits_of(factor)));
        let (input, _read) =
            self.stream.read("sendbuff", sendbuff, len.saturating_mul(self.world_size()))?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: the output is lent for `len` elements, and the input for as many of each rank.
        self.enqueue(move |comm| unsafe {
            raw::reduce_scatter_premultiplied(comm, input, output, len, T::DATA_TYPE, factor)
        })
    }
}
