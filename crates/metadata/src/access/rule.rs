//! One ACL, and the types of its fields.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::check_text;
use crate::display::{Excerpt, Text};

/// As a literal name this matches every resource of its type, and as a host it matches every address.
pub const WILDCARD: &str = "*";
/// The principal of a rule that applies to every caller.
pub const EVERYONE: &str = "User:*";
/// The resource name of the cluster in ACLs.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// Allows or denies one operation on some resources, to one principal at one host.
///
/// The order of the fields is the order in which [`AclSet`](super::AclSet) searches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub resource_type: ResourceType,
    pub pattern: Pattern,
    pub name: Arc<str>,
    /// The principal, such as `User:app`.
    pub principal: Arc<str>,
    pub host: Host,
    pub operation: Operation,
    pub permission: Permission,
}

/// A resource that a client wants to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Cluster,
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
}

/// One IP address, or the wildcard. The original spelling is kept, because tools compare what they read back.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Host {
    address: Option<IpAddr>,
    spelling: Box<str>,
}

macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($variant = $code),*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns the code that Kafka's protocol uses.
            pub fn code(self) -> i8 {
                self as i8
            }

            pub fn from_code(code: i8) -> Option<Self> {
                Self::ALL.iter().copied().find(|it| it.code() == code)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(self, f)
            }
        }
    };
}

coded! {
    /// No operation here uses the types `DelegationToken` and `User`, but tools still create ACLs for them.
    ResourceType { Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7 }
}
coded! {
    /// How a rule's name is compared with a resource's.
    Pattern { Literal = 3, Prefixed = 4 }
}
coded! {
    Operation {
        All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8, ClusterAction = 9,
        DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12, CreateTokens = 13, DescribeTokens = 14,
    }
}
coded! {
    Permission { Deny = 2, Allow = 3 }
}

impl Acl {
    /// The maximum length of a resource name and of a principal, in bytes.
    pub const LONGEST_TEXT: usize = 512;

    /// Validates the ACL before it is stored.
    pub fn check(&self) -> Result<(), String> {
        for (noun, text) in [("resource name", &self.name), ("principal", &self.principal)] {
            check_text(noun, text, Self::LONGEST_TEXT)?;
        }
        if self.resource_type == ResourceType::Cluster && *self.name != *CLUSTER_NAME {
            return Err(format!("a rule for the cluster must have the name {CLUSTER_NAME}"));
        }
        match self.principal.split_once(':') {
            Some((kind, name)) if !kind.is_empty() && !name.is_empty() => Ok(()),
            _ => Err(format!("{} is no principal; write one as User:name", Excerpt(&self.principal))),
        }
    }

    /// Returns whether the ACL applies to the operation `wanted`. Only an ACL that allows has implied operations.
    pub fn covers_operation(&self, wanted: Operation) -> bool {
        use Operation::{All, Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
        let implied = matches!(
            (self.operation, wanted),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        self.operation == All || self.operation == wanted || (implied && self.permission == Permission::Allow)
    }

    /// Returns whether the ACL's pattern matches this resource name.
    pub fn covers(&self, name: &str) -> bool {
        match self.pattern {
            Pattern::Literal => *self.name == *name || self.is_wildcard(),
            Pattern::Prefixed => name.starts_with(&*self.name),
        }
    }

    pub fn is_wildcard(&self) -> bool {
        self.pattern == Pattern::Literal && *self.name == *WILDCARD
    }
}

impl<'a> Resource<'a> {
    pub fn resource_type(self) -> ResourceType {
        match self {
            Self::Cluster => ResourceType::Cluster,
            Self::Topic(_) => ResourceType::Topic,
            Self::Group(_) => ResourceType::Group,
            Self::TransactionalId(_) => ResourceType::TransactionalId,
        }
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Cluster => CLUSTER_NAME,
            Self::Topic(name) | Self::Group(name) | Self::TransactionalId(name) => name,
        }
    }
}

impl Host {
    /// The length of the longest IPv6 address with the longest zone.
    const LONGEST: usize = 64;

    /// Parses `*` or an IP address. Java adds a zone to some IPv6 addresses, which is ignored.
    pub fn parse(spelling: &str) -> Option<Self> {
        let address = match spelling.split_once('%') {
            _ if spelling == WILDCARD => None,
            _ if spelling.len() > Self::LONGEST => return None,
            Some((address, _zone)) => Some(IpAddr::V6(address.parse().ok()?)),
            None => Some(spelling.parse().ok()?),
        };
        Some(Self { address: address.map(|address| address.to_canonical()), spelling: spelling.into() })
    }

    /// Returns the address, or `None` for the wildcard. An IPv4 address is never in its IPv6-mapped form.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    pub fn as_str(&self) -> &str {
        &self.spelling
    }
}

impl TryFrom<String> for Host {
    type Error = String;

    fn try_from(spelling: String) -> Result<Self, String> {
        Self::parse(&spelling).ok_or_else(|| format!("{spelling:?} is neither an IP address nor *"))
    }
}

impl From<Host> for String {
    fn from(host: Host) -> Self {
        host.spelling.into()
    }
}

impl ResourceType {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Group => "group",
            Self::Cluster => "cluster",
            Self::TransactionalId => "transactional id",
            Self::DelegationToken => "delegation token",
            Self::User => "user",
        }
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.permission == Permission::Allow { "allow" } else { "deny" };
        write!(f, "{verb} {} {} on ", Text(&self.principal), self.operation)?;
        let noun = self.resource_type.noun();
        let name = Text(&self.name);
        match self.pattern {
            _ if self.resource_type == ResourceType::Cluster => write!(f, "the cluster")?,
            _ if self.is_wildcard() => write!(f, "every {noun}")?,
            Pattern::Literal => write!(f, "{noun} {name}")?,
            Pattern::Prefixed => write!(f, "every {noun} that starts with {name}")?,
        }
        self.host.address.map_or(Ok(()), |address| write!(f, " from {address}"))
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(f, "the cluster"),
            _ => write!(f, "{} {}", self.resource_type().noun(), Excerpt(self.name())),
        }
    }
}
