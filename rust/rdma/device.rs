// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their registration.

use crate::{
    bindings, c_enum, counters,
    netdev::NetdevNotifier,
    object::{errno, no_udata, Object},
    port,
    uverbs::context,
    verbs::ah,
    verbs::cq,
    verbs::mr,
    verbs::pd,
    verbs::qp,
    verbs::wq,
};
use core::{marker::PhantomData, ops::Deref, ptr::NonNull};
use kernel::{device::Bound, error::to_result, prelude::*, str::CString, types::Opaque};

c_enum! {
    /// Tells rdma-core which of its providers drives the device.
    pub enum DriverId { Unknown = RDMA_DRIVER_UNKNOWN, Mana = RDMA_DRIVER_MANA }
}

/// The driver's side of an RDMA device.
pub trait Provider:
    port::Operations + counters::Operations + Send + Sync + Sized + 'static
{
    /// Which user-space provider matches.
    const DRIVER_ID: DriverId;
    /// The version of the provider's user ABI.
    const ABI_VERSION: u32;

    /// The data of a user context.
    type Context: context::Operations<Self>;
    /// The data of a protection domain.
    type Pd: pd::Operations<Self>;
    /// The data of a memory region.
    type Mr: mr::Operations<Self>;
    /// The data of a memory window.
    type Mw: mr::WindowOperations<Self>;
    /// The data of an allocation of device memory.
    type Dm: mr::DeviceMemoryOperations<Self>;
    /// The data of a completion queue.
    type Cq: cq::Operations<Self>;
    /// The data of a queue pair.
    type Qp: qp::Operations<Self>;
    /// The data of a receive work queue.
    type Wq: wq::Operations<Self>;
    /// The data of an address handle.
    type Ah: ah::Operations<Self>;

    /// The device's limits. They must not change: the core keeps those of the registration.
    fn attributes(&self) -> Attributes;
}

/// The part of `struct ib_device_attr` that is a provider's to choose.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// The vendor's number.
    pub vendor_id: u32,
    /// The vendor's number for the device.
    pub vendor_part_id: u32,
    /// The length of the longest memory region.
    pub max_mr_size: u64,
    /// A bit for each page size that a region can have.
    pub page_size_cap: u64,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The most outstanding requests on one work queue.
    pub max_qp_wr: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u32,
    /// The most SGEs in a receive.
    pub max_recv_sge: u32,
    /// The most SGEs in a READ.
    pub max_sge_rd: u32,
    /// The most completion queues.
    pub max_cq: u32,
    /// The most entries in one.
    pub max_cqe: u32,
    /// The most memory regions.
    pub max_mr: u32,
    /// The most memory windows.
    pub max_mw: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most READs that a queue pair answers at once.
    pub max_qp_rd_atom: u32,
    /// The most READs that it has in flight.
    pub max_qp_init_rd_atom: u32,
    /// The most pages in a fast registration, or zero if there is none.
    pub max_fast_reg_page_list_len: u32,
    /// An acknowledgement takes at most 4.096 µs times two to this power.
    pub local_ca_ack_delay: u8,
    /// Whether a responder sends RNR NAKs.
    pub rnr_nak: bool,
    /// Whether raw packet QPs offload IP checksums.
    pub raw_ip_checksum: bool,
}

/// What a device is registered as.
pub struct Config<'a> {
    /// Its name, to which an underscore and the first free number are added. It has no `%`.
    pub name: &'a CStr,
    /// Its node and system image GUID, in network order.
    pub guid: [u8; 8],
    /// The number of ports.
    pub ports: u32,
    /// The number of completion vectors.
    pub vectors: u32,
    /// Whether it has memory of its own to allocate.
    pub device_memory: bool,
}

/// An RDMA device. It dereferences to the provider's data.
///
/// # Invariants
///
/// It is the `ib_device` of an `Object<ib_device, P>` whose data is initialised.
#[repr(transparent)]
pub struct Device<P>(Opaque<bindings::ib_device>, PhantomData<P>);

impl<P> Device<P> {
    /// # Safety
    ///
    /// `raw` must be the device of a [`Registration<P>`] that lasts for `'a`. It is, for the
    /// device of any argument of a callback that was installed for `P`.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(raw: *mut bindings::ib_device) -> &'a Self {
        // SAFETY: `Self` is a transparent wrapper, and the caller's promise is its invariant.
        unsafe { &*raw.cast() }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_device {
        self.0.get()
    }
}

impl<P> Deref for Device<P> {
    type Target = P;

    #[inline]
    fn deref(&self) -> &P {
        // SAFETY: The data is initialised by the type invariant.
        unsafe { Object::data(self.as_raw()) }
    }
}

/// Owns a device's allocation and the provider's data in it.
///
/// # Invariants
///
/// The pointer comes from `ib_alloc_device`, and satisfies the invariant of [`Device<P>`].
struct Allocation<P>(NonNull<bindings::ib_device>, PhantomData<P>);

impl<P> Drop for Allocation<P> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. The device is not registered, so nothing else uses the
        // data.
        unsafe {
            Object::<_, P>::destroy(self.0.as_ptr());
            bindings::ib_dealloc_device(self.0.as_ptr());
        }
    }
}

/// A registered device. Dropping it removes the device from all its users, which destroys their
/// objects, and then drops the provider's data.
///
/// # Invariants
///
/// `allocation` is registered, with the callbacks for `P`.
pub struct Registration<'bound, P: Provider> {
    follower: Option<Pin<KBox<NetdevNotifier<P>>>>,
    allocation: Allocation<P>,
    _parent: PhantomData<&'bound ()>,
}

// SAFETY: A device can be unregistered from any thread, and `P` is `Send` and `Sync`.
unsafe impl<P: Provider> Send for Registration<'_, P> {}

impl<'bound, P: Provider> Registration<'bound, P> {
    /// Registers a device below `parent`, which does its DMA and so must stay bound.
    pub fn new(
        module: &'static ThisModule,
        parent: &'bound kernel::device::Device<Bound>,
        config: Config<'_>,
        data: impl PinInit<P>,
    ) -> Result<Self> {
        // The core uses the name as a format string.
        if config.name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let name = CString::try_from_fmt(fmt!("{}_%d", config.name))?;

        let size = Object::<bindings::ib_device, P>::SIZE;
        // SAFETY: The size is at least that of an `ib_device`.
        let raw = unsafe { bindings::rdma_helper_alloc_device(size) };
        let allocation = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: `raw` is a new allocation of that size, which `Allocation` frees.
        unsafe { Object::init(raw, data) };
        // INVARIANT: The data was just initialised.
        let allocation = Allocation(allocation, PhantomData::<P>);
        // SAFETY: The reference is only used while `allocation` lives.
        let device = unsafe { Device::<P>::from_raw(raw) };

        let mut ops = KBox::<bindings::ib_device_ops>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
        // SAFETY: The memory is zeroed, which is a table without operations.
        let ops = unsafe { ops.assume_init_mut() };
        ops.owner = module.as_ptr();
        install::<P>(ops, device, &config);

        let parent = core::ptr::from_ref(parent).cast_mut().cast();
        // SAFETY: Nothing else knows of the device yet. The kernel's `Device` is a transparent
        // wrapper, and a registered child holds a reference to its parent.
        unsafe {
            bindings::ib_set_device_ops(raw, ops);
            (*raw).node_type = bindings::RDMA_NODE_IB_CA as u8;
            (*raw).node_guid = u64::from_ne_bytes(config.guid);
            (*raw).phys_port_cnt = config.ports;
            (*raw).num_comp_vectors = config.vectors.try_into()?;
            (*core_device(raw)).parent = parent;
        }

        // SAFETY: The follower is dropped before `allocation`, here and in `Self`.
        let follower = Some(unsafe { NetdevNotifier::new(device) }?);
        // SAFETY: The device is set up, and the name formats one number.
        to_result(unsafe { bindings::ib_register_device(raw, name.as_char_ptr(), parent) })?;
        // INVARIANT: It was just registered.
        Ok(Self {
            follower,
            allocation,
            _parent: PhantomData,
        })
    }
}

impl<P: Provider> Deref for Registration<'_, P> {
    type Target = P;

    fn deref(&self) -> &P {
        // SAFETY: The data lasts as long as `allocation`.
        unsafe { Object::data(self.allocation.0.as_ptr()) }
    }
}

impl<P: Provider> Drop for Registration<'_, P> {
    fn drop(&mut self) {
        // Unregistering lets go of the netdevs, and nothing may take them again.
        self.follower = None;
        // SAFETY: The device is registered by the type invariant.
        unsafe { bindings::ib_unregister_device(self.allocation.0.as_ptr()) };
    }
}

/// The `struct device` within an RDMA device.
///
/// # Safety
///
/// `raw` must be valid.
pub(crate) unsafe fn core_device(raw: *mut bindings::ib_device) -> *mut bindings::device {
    // SAFETY: By the caller's promise. Both members of the union start with the device.
    unsafe { (&raw mut (*raw).__bindgen_anon_1).cast() }
}

fn install<P: Provider>(ops: &mut bindings::ib_device_ops, provider: &P, config: &Config<'_>) {
    ops.driver_id = P::DRIVER_ID as u32;
    ops.uverbs_abi_ver = P::ABI_VERSION;
    ops.set_uverbs_robust_udata(1);
    ops.query_device = Some(query_device::<P>);
    ah::install::<P>(ops);
    context::install::<P>(ops);
    counters::install(ops, provider);
    cq::install::<P>(ops);
    mr::install::<P>(ops, &provider.attributes(), config);
    pd::install::<P>(ops);
    port::install::<P>(ops);
    qp::install::<P>(ops);
    wq::install::<P>(ops);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn query_device<P: Provider>(
    device: *mut bindings::ib_device,
    out: *mut bindings::ib_device_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (ours, guid, out) = unsafe {
        (
            Device::<P>::from_raw(device).attributes(),
            (*device).node_guid,
            &mut *out,
        )
    };
    let flag = |on: bool, bit| if on { bit as u64 } else { 0 };
    out.sys_image_guid = guid;
    out.device_cap_flags = flag(guid != 0, bindings::IB_DEVICE_SYS_IMAGE_GUID)
        | flag(ours.rnr_nak, bindings::IB_DEVICE_RC_RNR_NAK_GEN)
        | flag(
            ours.max_fast_reg_page_list_len != 0,
            bindings::IB_DEVICE_MEM_MGT_EXTENSIONS,
        );
    out.raw_packet_caps = u32::from(ours.raw_ip_checksum) * bindings::IB_RAW_PACKET_CAP_IP_CSUM;
    out.max_res_rd_atom = ours
        .max_qp_rd_atom
        .saturating_mul(ours.max_qp)
        .min(i32::MAX as u32);
    out.max_pkeys = 1;
    macro_rules! copy {
        ($($field:ident)*) => { $(out.$field = ours.$field;)* };
    }
    copy!(vendor_id vendor_part_id max_mr_size page_size_cap max_qp max_qp_wr max_send_sge);
    copy!(max_recv_sge max_sge_rd max_cq max_cqe max_mr max_mw max_pd max_ah max_qp_rd_atom);
    copy!(max_qp_init_rd_atom max_fast_reg_page_list_len local_ca_ack_delay);
    // SAFETY: The core passes null or valid udata.
    errno(unsafe { no_udata(udata) })
}
