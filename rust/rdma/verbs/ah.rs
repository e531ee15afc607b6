// SPDX-License-Identifier: GPL-2.0

//! Routes, and the kernel's address handles for them.

use crate::{
    bindings,
    device::{Device, Provider},
    object::{errno, Object},
    port::Gid,
};
use core::mem::ManuallyDrop;
use kernel::{alloc::Flags, prelude::*};

/// A route as its consumer gave it: the fields of `struct rdma_ah_attr` that RoCE uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    /// The destination GID.
    pub dgid: [u8; 16],
    /// The IPv6 flow label, or zero for none.
    pub flow_label: u32,
    /// The MAC address of the next hop.
    pub dmac: [u8; 6],
    /// The port that packets leave by.
    pub port: u8,
    /// Where the source is in that port's GID table.
    pub sgid_index: u8,
    /// The time to live.
    pub hop_limit: u8,
    /// DSCP above two ECN bits.
    pub traffic_class: u8,
    /// The service level.
    pub sl: u8,
    /// The most that the path carries, as an `enum ib_rate`.
    pub static_rate: u8,
}

impl Attributes {
    pub(crate) fn write(&self, out: &mut bindings::rdma_ah_attr) {
        out.type_ = bindings::RDMA_AH_ATTR_TYPE_ROCE;
        out.ah_flags = bindings::IB_AH_GRH as u8;
        out.__bindgen_anon_1.roce = ManuallyDrop::new(bindings::roce_ah_attr { dmac: self.dmac });
        (out.port_num, out.sl, out.static_rate) = (self.port.into(), self.sl, self.static_rate);
        let grh = &mut out.grh;
        grh.dgid.raw = ManuallyDrop::new(self.dgid);
        (grh.flow_label, grh.sgid_index) = (self.flow_label, self.sgid_index);
        (grh.hop_limit, grh.traffic_class) = (self.hop_limit, self.traffic_class);
    }
}

/// A RoCE v2 route, with its source resolved.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The GID at `sgid_index`.
    pub source: Gid,
    /// The rest.
    pub attributes: Attributes,
}

impl Route {
    /// # Safety
    ///
    /// The `sgid_attr` of `attr` must be null or valid.
    pub(crate) unsafe fn new(attr: &bindings::rdma_ah_attr) -> Result<Self> {
        let has_grh = u32::from(attr.ah_flags) & bindings::IB_AH_GRH != 0;
        if attr.type_ != bindings::RDMA_AH_ATTR_TYPE_ROCE || !has_grh {
            return Err(EINVAL);
        }
        // SAFETY: By the caller's promise. The unions hold bytes, and the type says which.
        let (source, dgid, dmac) = unsafe {
            (
                Gid::from_attr(attr.grh.sgid_attr)?,
                *attr.grh.dgid.raw,
                attr.__bindgen_anon_1.roce.dmac,
            )
        };
        let attributes = Attributes {
            dgid,
            flow_label: attr.grh.flow_label,
            dmac,
            port: attr.port_num.try_into()?,
            sgid_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            sl: attr.sl,
            static_rate: attr.static_rate,
        };
        Ok(Self { source, attributes })
    }

    /// The UDP source port. Without a flow label, that of a connection follows from the local and
    /// the remote QP number.
    pub fn source_port(&self, connection: Option<(u32, u32)>) -> u16 {
        // SAFETY: Both functions only compute.
        unsafe {
            bindings::rdma_helper_udp_sport(match (self.attributes.flow_label, connection) {
                (0, Some((local, remote))) => bindings::rdma_helper_flow_label(local, remote),
                (label, _) => label,
            })
        }
    }
}

/// The provider's data for an address handle. Its drop must not sleep.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a handle. It may sleep only if `flags` allow allocations to.
    fn new(provider: &P, route: &Route, flags: Flags) -> Result<Self>;
}

pub(crate) type Ah<P> = Object<bindings::ib_ah, <P as Provider>::Ah>;

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ah = Ah::<P>::SIZE;
    ops.create_ah = Some(create_ah::<P>);
    ops.destroy_ah = Some(destroy_ah::<P>);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn create_ah<P: Provider>(
    raw: *mut bindings::ib_ah,
    attr: *mut bindings::rdma_ah_init_attr,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new handle on our device, and attributes that it has resolved.
    let (device, route, flags) = unsafe {
        (
            Device::<P>::from_raw((*raw).device),
            Route::new(&*(*attr).ah_attr),
            (*attr).flags,
        )
    };
    let flags = match flags & bindings::RDMA_CREATE_AH_SLEEPABLE {
        0 => GFP_ATOMIC,
        _ => GFP_KERNEL,
    };
    let data = route.and_then(|route| P::Ah::new(device, &route, flags));
    // SAFETY: It allocated `size_ib_ah` bytes, and calls `destroy_ah` before it frees them.
    errno(data.map(|data| unsafe { Ah::<P>::init(raw, data) }))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn destroy_ah<P: Provider>(raw: *mut bindings::ib_ah, _: u32) -> c_int {
    // SAFETY: The core is done with the handle.
    unsafe { Ah::<P>::destroy(raw) };
    0
}
