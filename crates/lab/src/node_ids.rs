//! Which nodes a cluster has, and the id that the next one gets.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Role;

pub(crate) const FIRST_CONTROLLER: i32 = 101;
pub(crate) const MAX_BROKERS: usize = 100;
pub(crate) const MAX_CONTROLLERS: usize = 9;

/// The ids of a cluster's nodes. Each id tells its role.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeIds(BTreeSet<i32>);

impl NodeIds {
    /// Returns the first ids of each role.
    pub fn new(brokers: usize, controllers: usize) -> Self {
        Self(ids_of(Role::Broker).take(brokers).chain(ids_of(Role::Controller).take(controllers)).collect())
    }

    pub fn contains(&self, id: i32) -> bool {
        self.0.contains(&id)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = i32> {
        self.0.range(ids_of(role)).copied()
    }

    /// Returns the brokers and then the controllers.
    pub fn iter(&self) -> impl Iterator<Item = (Role, i32)> {
        [Role::Broker, Role::Controller].into_iter().flat_map(|role| self.with_role(role).map(move |id| (role, id)))
    }

    /// Adds the lowest id that is free, and returns it.
    pub fn add(&mut self, role: Role) -> Result<i32, String> {
        let free = ids_of(role).find(|&id| self.0.insert(id));
        free.ok_or_else(|| format!("a local cluster has at most {} {role}s", ids_of(role).count()))
    }

    /// Removes an id, unless it is the last of its role.
    pub fn remove(&mut self, id: i32) -> Result<(), String> {
        let (role, _) = self.iter().find(|it| it.1 == id).ok_or_else(|| format!("the cluster has no node {id}"))?;
        if self.with_role(role).count() == 1 {
            return Err(format!("{role} {id} is the only {role}; add another first"));
        }
        self.0.remove(&id);
        Ok(())
    }
}

/// Returns every id that a node of this role can have.
pub(crate) fn ids_of(role: Role) -> RangeInclusive<i32> {
    match role {
        Role::Broker => 1..=MAX_BROKERS as i32,
        Role::Controller => FIRST_CONTROLLER..=FIRST_CONTROLLER + MAX_CONTROLLERS as i32 - 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_node_gets_the_lowest_free_id_and_each_role_keeps_one_node() {
        let mut ids = NodeIds::new(2, MAX_CONTROLLERS);
        assert_eq!(ids.add(Role::Controller).unwrap_err(), "a local cluster has at most 9 controllers");
        ids.remove(1).unwrap();
        assert_eq!(ids.remove(2).unwrap_err(), "broker 2 is the only broker; add another first");
        assert_eq!([ids.add(Role::Broker), ids.add(Role::Broker)], [Ok(1), Ok(3)]);
    }
}
