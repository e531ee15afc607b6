// SPDX-License-Identifier: GPL-2.0

//! Tests of the CQ table, with a mock of mana.ko's event dispatch.

use gdma::{
    cq_table::{CqCallback, CqTable, InstalledCq},
    fixture::{Function, Recipient, SLOTS},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mana_hw::id::CqId;

const ID: CqId = CqId(3);

/// A CQ callback that counts its completion events.
#[derive(Clone)]
struct Counter(Arc<Atomic<u32>>);

impl CqCallback for Counter {
    fn interrupt(&mut self) {
        self.0.add(1, Relaxed);
    }
}

impl Counter {
    fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

type Table = Arc<CqTable<Counter>>;

fn setup() -> Result<(Arc<Function>, Table)> {
    let function = Function::new()?;
    let table = function.table()?;
    Ok((function, table))
}

fn install(table: &Table, id: CqId) -> Result<(InstalledCq<Counter>, Counter)> {
    let counter = Counter(Arc::new(Atomic::new(0), GFP_KERNEL)?);
    Ok((table.install(id, counter.clone())?, counter))
}

#[kunit_tests(mana_rdma_cq_table)]
mod tests {
    use super::*;

    #[test]
    fn install_routes_each_id_to_its_handler() -> Result {
        let (function, table) = setup()?;
        let (first_id, last_id) = (CqId(0), CqId(SLOTS as u32 - 1));
        let (_first, first) = install(&table, first_id)?;
        let (_last, last) = install(&table, last_id)?;
        for id in [first_id, last_id, last_id] {
            assert_eq!(function.event(id), Recipient::Driver);
        }
        assert_eq!((first.count(), last.count()), (1, 2));
        assert_eq!(function.event(ID), Recipient::Nobody);
        Ok(())
    }

    #[test]
    fn remove_swallows_late_events() -> Result {
        let (function, table) = setup()?;
        let (installed, counter) = install(&table, ID)?;
        drop(installed);
        assert_eq!(function.event(ID), Recipient::Driver);
        assert_eq!(counter.count(), 0);
        // The table has dropped its reference to the handler.
        assert!(Arc::into_unique_or_drop(counter.0).is_some());
        Ok(())
    }

    #[test]
    fn out_of_range_is_refused() -> Result {
        let (_function, table) = setup()?;
        assert_eq!(install(&table, CqId(SLOTS as u32)).err(), Some(ERANGE));
        Ok(())
    }

    #[test]
    fn invalid_id_is_refused() -> Result {
        let (_function, table) = setup()?;
        assert_eq!(install(&table, CqId(u32::MAX)).err(), Some(ERANGE));
        Ok(())
    }

    #[test]
    fn double_install_leaves_the_first() -> Result {
        let (function, table) = setup()?;
        let (_installed, counter) = install(&table, ID)?;
        assert_eq!(install(&table, ID).err(), Some(EEXIST));
        assert_eq!(install(&function.table()?, ID).err(), Some(EEXIST));
        function.event(ID);
        assert_eq!(counter.count(), 1);
        Ok(())
    }

    #[test]
    fn entry_that_is_not_ours_is_not_replaced() -> Result {
        let (function, table) = setup()?;
        function.set_ethernet(ID, true);
        assert_eq!(install(&table, ID).err(), Some(EEXIST));
        assert_eq!(function.event(ID), Recipient::Ethernet);
        Ok(())
    }

    #[test]
    fn entry_that_is_not_ours_is_not_removed() -> Result {
        let (function, table) = setup()?;
        let (installed, _) = install(&table, ID)?;
        function.set_ethernet(ID, true);
        drop(installed);
        drop(table);
        assert_eq!(function.event(ID), Recipient::Ethernet);
        Ok(())
    }

    #[test]
    fn id_reuse_reaches_only_the_new_handler() -> Result {
        let (function, table) = setup()?;
        let (installed, old) = install(&table, ID)?;
        drop(installed);
        let (installed, new) = install(&table, ID)?;
        function.event(ID);
        assert_eq!((old.count(), new.count()), (0, 1));

        drop(installed);
        function.set_ethernet(ID, true);
        function.set_ethernet(ID, false);
        let (_installed, newest) = install(&table, ID)?;
        function.event(ID);
        assert_eq!((new.count(), newest.count()), (1, 1));
        Ok(())
    }

    #[test]
    fn id_reuse_across_devices_survives_the_first() -> Result {
        let (function, first) = setup()?;
        drop(install(&first, ID)?);
        let second = function.table()?;
        let (_installed, counter) = install(&second, ID)?;
        drop(first);
        function.event(ID);
        assert_eq!(counter.count(), 1);
        Ok(())
    }

    #[test]
    fn dropping_the_table_empties_its_slots() -> Result {
        let (function, table) = setup()?;
        drop(install(&table, ID)?);
        drop(table);
        assert_eq!(function.event(ID), Recipient::Nobody);
        Ok(())
    }
}
