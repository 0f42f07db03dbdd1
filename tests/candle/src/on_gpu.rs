//! Collectives on candle's CUDA tensors, on candle's own stream.

use anyhow::{Context, Result, bail};
use candle_core::cuda::CudaDType;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView, DeviceRepr, ValidAsZeroBits};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, Device, Storage, Tensor};
use rankfold::cudarc::{NcclError, NcclType, ReduceOp};
use rankfold::{CommunicatorBuilder, Id};

pub struct Comm {
    comm: rankfold::cudarc::Comm,
    device: CudaDevice,
}

pub trait Value: CudaDType + DeviceRepr + ValidAsZeroBits + NcclType {}

impl<T: CudaDType + DeviceRepr + ValidAsZeroBits + NcclType> Value for T {}

pub fn device(rank: usize) -> Result<Device> {
    Ok(Device::new_cuda(rank % rankfold::Device::cuda_count()?)?)
}

impl Comm {
    pub fn join(
        settings: &CommunicatorBuilder,
        device: &Device,
        rank: usize,
        world: usize,
        id: Id,
    ) -> Result<Self> {
        let device = device.as_cuda_device()?.clone();
        let comm =
            rankfold::cudarc::Comm::join(settings, device.cuda_stream(), rank, world, id.into())?;
        Ok(Self { comm, device })
    }

    pub fn split(&mut self, colour: u32) -> Result<Self> {
        let comm = self.comm.split(Some(colour), 0)?.context("it has a colour")?;
        Ok(Self { comm, device: self.device.clone() })
    }

    pub fn sum<T: Value>(&mut self, tensor: &Tensor) -> Result<Tensor> {
        self.make::<T>(tensor.dims(), |sum| {
            read(tensor, |own| self.comm.all_reduce(own, sum, &ReduceOp::Sum))
        })
    }

    pub fn all_gather(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let len = tensor.elem_count() * self.comm.world_size();
        self.make::<f32>(&[len], |all| read(tensor, |own| self.comm.all_gather(own, all)))
    }

    pub fn send<T: Value>(&mut self, tensor: &Tensor, peer: usize) -> Result<()> {
        read::<T, _>(tensor, |values| self.comm.send(values, peer as i32))
    }

    pub fn recv<T: Value>(&mut self, shape: &[usize], peer: usize) -> Result<Tensor> {
        self.make::<T>(shape, |values| Ok(self.comm.recv(values, peer as i32).map(drop)?))
    }

    fn make<T: Value>(
        &self,
        shape: &[usize],
        fill: impl FnOnce(&mut CudaSlice<T>) -> Result<()>,
    ) -> Result<Tensor> {
        let mut values = self.device.alloc_zeros(shape.iter().product())?;
        fill(&mut values)?;
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(values, self.device.clone()));
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

fn read<T: Value, R>(
    tensor: &Tensor,
    call: impl FnOnce(&CudaView<'_, T>) -> Result<R, NcclError>,
) -> Result<()> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets())
    else {
        bail!("a tensor must be contiguous and on the GPU");
    };
    Ok(call(&storage.as_cuda_slice()?.slice(start..end)).map(drop)?)
}
