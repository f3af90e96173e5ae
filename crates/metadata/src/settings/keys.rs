//! The settings table. Validation, typed reads, DescribeConfigs and `docs/configuration.md` all come from it.
//!
//! A row gives the key and the type that it is read as; then the name, the allowed values and the default (empty for
//! none); then what else applies to it; and last its description. Names, meanings and defaults are Kafka's.

use std::marker::PhantomData;
use std::time::Duration;

use super::Kind::{Boolean, Choice, Choices, Double, Int, List, Long, Off, Secret, Short, Text};
use super::{Key, Setting};

const INT: i32 = i32::MAX;
const LONG: i64 = i64::MAX;
const NEVER: &str = "9223372036854775807";
const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const RACK_AWARE_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const NO_TIERS: &str = "there is no tiered storage, so size retention for the local disk";
const ASSIGNORS: &[&str] = &[
    "uniform",
    "range",
    "org.apache.kafka.coordinator.group.assignor.UniformAssignor",
    "org.apache.kafka.coordinator.group.assignor.RangeAssignor",
];

macro_rules! table {
    ($($title:literal {$(
        $key:ident: $type:ty = ($name:literal, $kind:expr, $default:expr) $(.$more:ident($($with:expr)?))*
        $description:literal;
    )*})*) => {
        $($(
            #[doc = $description]
            pub const $key: Key<$type> = Key {
                row: &Setting::new($name, $kind, $default, $description)$(.$more($($with)?))*,
                value: PhantomData,
            };
        )*)*

        /// Every setting.
        pub static ALL: &[&Setting] = &[$($($key.row,)*)*];

        /// Every setting, under the headings of the manual.
        pub static SECTIONS: &[(&str, &[&Setting])] = &[$(($title, &[$($key.row,)*]),)*];

        #[cfg(test)]
        pub(super) fn read_each(settings: &super::Settings) {
            $($(settings.get($key);)*)*
        }
    };
}

table! {
    "Identity and roles" {
        NODE_ID: i32 = ("node.id", Int(0, INT), "1").or(&[("broker.id", 1)])
            "This node's id, which no other node of the cluster has.";
        BROKER_ID: Option<i32> = ("broker.id", Int(-1, INT), "")
            "Another name for node.id.";
        PROCESS_ROLES: Vec<String> = ("process.roles", Choices(&["broker", "controller"]), "broker,controller")
            "Whether the node is a broker, a controller or both.";
        CLUSTER_ID: Option<String> = ("cluster.id", Text, "")
            "The cluster's id. If no node gives one, the first controller draws one.";
        BROKER_RACK: Option<String> = ("broker.rack", Text, "")
            "The broker's rack. A partition's replicas are spread over racks.";
        LOG_DIRS: String = ("log.dirs", Text, "/tmp/kafka-logs").or(&[("log.dir", 1)])
            "The data directory. There is only one.";
        LOG_DIR: Option<String> = ("log.dir", Text, "")
            "Another name for log.dirs.";
        METADATA_LOG_DIR: Option<String> = ("metadata.log.dir", Text, "")
            "The directory for a controller's store. Without it, log.dirs.";
    }

    "Listeners" {
        LISTENERS: Vec<String> = ("listeners", List, "")
            "The addresses to listen on, each as NAME://host:port. An empty host means every interface.";
        ADVERTISED_LISTENERS: Vec<String> = ("advertised.listeners", List, "")
            "The addresses that clients and other brokers are told, where they differ from listeners. An empty host \
             means the machine's name.";
        LISTENER_SECURITY_PROTOCOL_MAP: Vec<String> = ("listener.security.protocol.map", List, "")
            "Each listener's protocol, as NAME:PROTOCOL: PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL. Without it, a \
             listener is plaintext unless it is named after another protocol.";
        INTER_BROKER_LISTENER_NAME: Option<String> = ("inter.broker.listener.name", Text, "")
            "The listener at which followers reach this broker.";
        SECURITY_INTER_BROKER_PROTOCOL: String = ("security.inter.broker.protocol", Text, "PLAINTEXT")
            "Names that listener when inter.broker.listener.name is not set.";
        CONTROLLER_LISTENER_NAMES: Vec<String> = ("controller.listener.names", List, "CONTROLLER")
            "The listeners of the controller, which do not serve clients.";
        CONTROLLER_QUORUM_VOTERS: Vec<String> = ("controller.quorum.voters", List, "")
            "The voters, as id@host:port. A node that is the only controller can leave it out. A controller that is not \
             in its own list waits to be added. Once the cluster has formed, this only says where to dial.";
        CONTROLLER_QUORUM_BOOTSTRAP_SERVERS: Vec<String> = ("controller.quorum.bootstrap.servers", List, "")
            "Instead of that, controllers as host:port, which are asked for the voters. To form a cluster, each \
             controller lists every one, and all must be up. Any other node may list only some.";
        CONTROLLER_QUORUM_ADDRESSES: Vec<String> = ("controller.quorum.addresses", List, "")
            "Where this node dials these controllers, as id@host:port, in place of the addresses that they were added \
             with. It makes none of them a voter.";
        CONTROLLER_QUORUM_AUTO_JOIN_ENABLE: bool = ("controller.quorum.auto.join.enable", Boolean, "false")
            "Whether a controller that starts as an observer adds itself to the voters.";
        HTTP_LISTENER: Option<String> = ("http.listener", Text, "")
            "The host:port for health checks, metrics and the page, after https:// for TLS. They are off unless it is \
             set.";
        HTTP_ALLOWED_HOSTS: Vec<String> = ("http.allowed.hosts", List, "")
            "More host names under which the page is served without a login or TLS, such as a proxy's. One that \
             begins with a dot stands for a whole domain.";
    }

    "TLS" {
        SSL_KEYSTORE_TYPE: String = ("ssl.keystore.type", Text, "PEM").listener()
            "PEM, JKS or PKCS12. Whichever it says, the file's contents decide how it is read.";
        SSL_KEYSTORE_LOCATION: Option<String> = ("ssl.keystore.location", Text, "").listener()
            "A file with the node's private key and its certificate chain.";
        SSL_KEYSTORE_PASSWORD: Option<String> = ("ssl.keystore.password", Secret, "").listener()
            "That file's password, if it is JKS or PKCS #12.";
        SSL_KEYSTORE_KEY: Option<String> = ("ssl.keystore.key", Secret, "").listener()
            "The private key itself, instead of that file.";
        SSL_KEYSTORE_CERTIFICATE_CHAIN: Option<String> = ("ssl.keystore.certificate.chain", Secret, "").listener()
            "The certificate chain itself, instead of that file.";
        SSL_KEY_PASSWORD: Option<String> = ("ssl.key.password", Secret, "").listener()
            "The password of an encrypted PKCS #8 key, or of the key in a JKS store.";
        SSL_TRUSTSTORE_TYPE: String = ("ssl.truststore.type", Text, "PEM").listener()
            "As ssl.keystore.type, for the trusted certificates.";
        SSL_TRUSTSTORE_LOCATION: Option<String> = ("ssl.truststore.location", Text, "").listener()
            "A file with the certificates that clients and other nodes must be signed by.";
        SSL_TRUSTSTORE_PASSWORD: Option<String> = ("ssl.truststore.password", Secret, "").listener()
            "That file's password, if it is JKS or PKCS #12.";
        SSL_TRUSTSTORE_CERTIFICATES: Option<String> = ("ssl.truststore.certificates", Secret, "").listener()
            "Those certificates themselves, instead of that file.";
        SSL_CLIENT_AUTH: String = ("ssl.client.auth", Choice(&["none", "requested", "required"]), "none").listener()
            "Whether callers show a certificate. A SASL_SSL listener heeds it only under its own prefix.";
        SSL_PRINCIPAL_MAPPING_RULES: String = ("ssl.principal.mapping.rules", Text, "DEFAULT").listener()
            "Turns a certificate's subject into a user name: RULE:pattern/replacement/ with L or U after it, or \
             DEFAULT for the whole subject.";
        SSL_ENDPOINT_IDENTIFICATION_ALGORITHM: Option<String> =
            ("ssl.endpoint.identification.algorithm", Text, "https").listener()
            "With an empty value, a node does not check that another's certificate names the host that it dialled.";
        SSL_ENABLED_PROTOCOLS: Vec<String> = ("ssl.enabled.protocols", List, "TLSv1.2,TLSv1.3").listener()
            "The versions of TLS that are accepted. Those before 1.2 never are.";
        SSL_CIPHER_SUITES: Vec<String> = ("ssl.cipher.suites", List, "").listener()
            "Limits the cipher suites to these, by their standard names.";
    }

    "Logins and access rules" {
        SASL_ENABLED_MECHANISMS: Vec<String> = ("sasl.enabled.mechanisms", List, "").listener()
            "Any of PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512. Without it, those that have a JAAS entry.";
        SASL_JAAS_CONFIG: Option<String> = ("sasl.jaas.config", Secret, "").listener()
            "A login module, usually after listener.name.NAME.MECHANISM. Its username and password are the node's \
             own, and each user_NAME is the password of a PLAIN user.";
        JAVA_SECURITY_AUTH_LOGIN_CONFIG: Option<String> = ("java.security.auth.login.config", Text, "")
            "A JAAS file, for listeners without sasl.jaas.config. It is also taken from a -D option in KAFKA_OPTS.";
        SASL_MECHANISM_INTER_BROKER_PROTOCOL: Option<String> = ("sasl.mechanism.inter.broker.protocol", Text, "")
            "The mechanism whose JAAS entry has the node's login for the inter-broker listener. Without it, the first \
             that has one.";
        SASL_MECHANISM_CONTROLLER_PROTOCOL: Option<String> = ("sasl.mechanism.controller.protocol", Text, "")
            "The same for the controllers' listener.";
        CONNECTIONS_MAX_REAUTH_MS: Duration = ("connections.max.reauth.ms", Long(0, LONG), "0").listener()
            "How long a SASL login lasts. A client that does not log in again by then is closed. 0 is for ever.";
        CONNECTION_FAILED_AUTHENTICATION_DELAY_MS: Duration =
            ("connection.failed.authentication.delay.ms", Int(0, INT), "100")
            "How long the answer to a failed login is held back.";
        AUTHORIZER_CLASS_NAME: Option<String> = ("authorizer.class.name", Text, "")
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer turns the access rules on.";
        SUPER_USERS: Option<String> = ("super.users", Text, "")
            "The principals that may do everything, with semicolons between them, such as User:admin;User:broker.";
        ALLOW_EVERYONE_IF_NO_ACL_FOUND: bool = ("allow.everyone.if.no.acl.found", Boolean, "false")
            "Whether a resource that no rule applies to is open to everyone.";
    }

    "For files that were written for other images" {
        ZOOKEEPER_CONNECT: Option<String> = ("zookeeper.connect", Text, "").controller()
            "Where the broker asks for its controllers, unless it is one or other settings name them. deploy.md has \
             the cases.";
        CREATE_TOPICS: Option<String> = ("create.topics", Text, "")
            "Topics that the broker creates at each start unless they exist, as name:partitions:replicas[:cleanup \
             policy] with commas between them.";
        ADVERTISED_HOST_NAME: Option<String> = ("advertised.host.name", Text, "")
            "The host that clients are told, if advertised.listeners is not set.";
        ADVERTISED_PORT: Option<i32> = ("advertised.port", Int(1, 65_535), "")
            "The port that clients are told, if advertised.listeners is not set.";
        SSL_KEYSTORE_FILENAME: Option<String> = ("ssl.keystore.filename", Text, "")
            "A file in /etc/kafka/secrets that stands for ssl.keystore.location.";
        SSL_KEYSTORE_CREDENTIALS: Option<String> = ("ssl.keystore.credentials", Secret, "")
            "A file there that holds ssl.keystore.password.";
        SSL_KEY_CREDENTIALS: Option<String> = ("ssl.key.credentials", Secret, "")
            "A file there that holds ssl.key.password.";
        SSL_TRUSTSTORE_FILENAME: Option<String> = ("ssl.truststore.filename", Text, "")
            "A file there that stands for ssl.truststore.location.";
        SSL_TRUSTSTORE_CREDENTIALS: Option<String> = ("ssl.truststore.credentials", Secret, "")
            "A file there that holds ssl.truststore.password.";
    }

    "The node's own output" {
        LOGGING_LEVEL: String = ("logging.level", Choice(&["error", "warn", "info", "debug", "trace"]), "info")
            .cluster()
            "The least severe messages that the node prints.";
        LOGGING_FORMAT: String = ("logging.format", Choice(&["text", "json"]), "text")
            "Whether messages are printed as text or as one JSON object a line.";
    }

    "Connections and requests" {
        SOCKET_REQUEST_MAX_BYTES: usize = ("socket.request.max.bytes", Int(1, INT), "104857600")
            "The largest request. A larger one closes its connection.";
        SASL_SERVER_MAX_RECEIVE_SIZE: usize = ("sasl.server.max.receive.size", Int(1, INT), "16384")
            "The largest request before a login. Kafka's default is 524288.";
        SOCKET_REQUEST_MAX_MS: Duration = ("socket.request.max.ms", Int(1, INT), "60000")
            "How long a request may take to arrive, from its first byte to its last.";
        CONNECTIONS_MAX_LOGIN_MS: Duration = ("connections.max.login.ms", Int(1, INT), "10000")
            "How long a new connection has for its TLS handshake and its login.";
        QUEUED_MAX_REQUEST_BYTES: Option<usize> = ("queued.max.request.bytes", Long(-1, LONG), "134217728")
            "The most memory for requests and responses, over all connections. One connection at a time may go \
             beyond it. Kafka's default is -1, for no limit.";
        MAX_CONNECTIONS: usize = ("max.connections", Int(0, INT), "16384").cluster()
            "The most client connections that a broker holds at once. Kafka's default is no limit.";
        MAX_CONNECTIONS_PER_IP: usize = ("max.connections.per.ip", Int(0, INT), "2147483647").cluster()
            "The most client connections from one address.";
        CONNECTIONS_MAX_IDLE_MS: Option<Duration> = ("connections.max.idle.ms", Long(-1, LONG), "600000")
            "A connection that is idle for this long is closed. -1 keeps it.";
        FETCH_MAX_BYTES: usize = ("fetch.max.bytes", Int(1024, INT), "57671680")
            "The most bytes of records in one fetch response, apart from a first batch that is larger.";
        MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS: usize =
            ("max.incremental.fetch.session.cache.slots", Int(0, INT), "1000")
            "The most fetch sessions that a broker keeps. Further clients send full requests.";
        MAX_INCREMENTAL_FETCH_SESSION_CACHE_BYTES: usize =
            ("max.incremental.fetch.session.cache.bytes", Int(0, INT), "33554432")
            "The most memory for fetch sessions. As much again remembers the last fetch of clients that have none. \
             Kafka has no such limit.";
        REPLICA_SELECTOR_CLASS: Option<String> = ("replica.selector.class", Choice(&[RACK_AWARE_SELECTOR]), "")
            "If this is set, a leader sends a consumer to a follower in the consumer's client.rack.";
        MAX_REQUEST_PARTITION_SIZE_LIMIT: i32 = ("max.request.partition.size.limit", Int(1, INT), "2000")
            "The most partitions in one DescribeTopicPartitions response. Clients ask again for the rest.";
        PRODUCER_ID_EXPIRATION_MS: Duration = ("producer.id.expiration.ms", Int(1, INT), "86400000").cluster()
            "How long a partition remembers an idempotent producer that has stopped writing.";
    }

    "Health and replication" {
        BROKER_HEARTBEAT_INTERVAL_MS: Duration = ("broker.heartbeat.interval.ms", Int(1, INT), "500")
            "The time between a broker's heartbeats. Kafka's default is 2000.";
        BROKER_SESSION_TIMEOUT_MS: Duration = ("broker.session.timeout.ms", Int(1, INT), "3000").controller()
            "A broker that is silent for this long is fenced. Kafka's default is 9000.";
        REPLICA_LAG_TIME_MAX_MS: Duration = ("replica.lag.time.max.ms", Long(1, LONG), "30000")
            "A follower leaves the ISR when a write has waited this long for it, or it has been silent this long.";
        CONTROLLED_SHUTDOWN_ENABLE: bool = ("controlled.shutdown.enable", Boolean, "true")
            "Whether a stopping broker first hands over its leaderships and leaves the ISRs.";
        AUTO_LEADER_REBALANCE_ENABLE: bool = ("auto.leader.rebalance.enable", Boolean, "true").controller()
            "Whether leadership returns to each partition's first replica by itself.";
        LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS: Duration =
            ("leader.imbalance.check.interval.seconds", Long(1, LONG), "300").controller()
            "How often the controller looks for leaderships to return.";
        MIN_INSYNC_REPLICAS: usize = ("min.insync.replicas", Int(1, INT), "1")
            .topic("min.insync.replicas").cluster_only().controller()
            "The fewest in-sync replicas with which acks=all writes are accepted and the high watermark moves. It is \
             capped at the partition's replica count.";
        UNCLEAN_LEADER_ELECTION_ENABLE: bool = ("unclean.leader.election.enable", Boolean, "false")
            .topic("unclean.leader.election.enable").cluster_only().controller()
            "Whether the most complete live log leads when no complete replica is alive, at the risk of losing \
             records.";
    }

    "Quotas and throttles" {
        QUOTA_WINDOW_SIZE_SECONDS: Duration = ("quota.window.size.seconds", Int(1, 600), "1")
            "A client may save up its quota for this long, and use that at once.";
        LEADER_REPLICATION_THROTTLED_RATE: Option<u64> = ("leader.replication.throttled.rate", Long(0, LONG), "")
            .cluster()
            "The bytes per second that a broker sends from its throttled replicas to followers outside the ISR.";
        FOLLOWER_REPLICATION_THROTTLED_RATE: Option<u64> = ("follower.replication.throttled.rate", Long(0, LONG), "")
            .cluster()
            "The bytes per second that a broker receives for its throttled replicas while they are outside the ISR.";
        LEADER_REPLICATION_THROTTLED_REPLICAS: super::ThrottledReplicas =
            ("leader.replication.throttled.replicas", super::Kind::Replicas, "").topic_only()
            "The replicas to which leader.replication.throttled.rate applies while they lead.";
        FOLLOWER_REPLICATION_THROTTLED_REPLICAS: super::ThrottledReplicas =
            ("follower.replication.throttled.replicas", super::Kind::Replicas, "").topic_only()
            "The replicas to which follower.replication.throttled.rate applies while they follow.";
    }

    "The controller" {
        CONTROLLER_QUORUM_ELECTION_TIMEOUT_MS: Duration = ("controller.quorum.election.timeout.ms", Int(1, INT), "1000")
            "How long the voters wait for an election to end before they start another.";
        CONTROLLER_QUORUM_FETCH_TIMEOUT_MS: Duration = ("controller.quorum.fetch.timeout.ms", Int(50, INT), "2000")
            "How long the voters wait for a silent active controller before they elect another.";
        METADATA_LOG_MAX_RECORD_BYTES_BETWEEN_SNAPSHOTS: u64 =
            ("metadata.log.max.record.bytes.between.snapshots", Long(1, LONG), "20971520")
            "The controller takes a snapshot after this many bytes of its log.";
        METADATA_LOG_MAX_SNAPSHOT_INTERVAL_MS: Duration =
            ("metadata.log.max.snapshot.interval.ms", Long(0, LONG), "3600000")
            "The controller takes a snapshot of changes that are this old. 0 turns that off.";
        METADATA_LOG_MAX_ENTRIES_BETWEEN_SNAPSHOTS: u64 =
            ("metadata.log.max.entries.between.snapshots", Long(1, LONG), "5000")
            "The controller takes a snapshot after this many entries of its log.";
    }

    "Creating and deleting topics" {
        AUTO_CREATE_TOPICS_ENABLE: bool = ("auto.create.topics.enable", Boolean, "true")
            "Whether a client's first use of a topic creates it.";
        DELETE_TOPIC_ENABLE: bool = ("delete.topic.enable", Boolean, "true").controller()
            "Whether topics can be deleted.";
        NUM_PARTITIONS: i32 = ("num.partitions", Int(1, INT), "1").controller()
            "The partitions of a topic that is created without a count.";
        DEFAULT_REPLICATION_FACTOR: i16 = ("default.replication.factor", Short(1, i16::MAX), "1").controller()
            "The replicas of a topic that is created without a count.";
        MAX_PARTITIONS: usize = ("max.partitions", Int(1, INT), "200000").controller()
            "The most partitions in the cluster, over all topics.";
    }

    "Records" {
        MESSAGE_MAX_BYTES: usize = ("message.max.bytes", Int(0, INT), "1048588").topic("max.message.bytes")
            "The largest batch, as it is sent.";
        COMPRESSION_TYPE: String =
            ("compression.type", Choice(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]), "producer")
            .topic("compression.type")
            "How new batches are stored. The leader recompresses a batch that comes in another codec.";
        COMPRESSION_GZIP_LEVEL: i32 = ("compression.gzip.level", Int(-1, 9), "-1").topic("compression.gzip.level")
            "The level at which a batch is recompressed as gzip. -1 means 6.";
        COMPRESSION_LZ4_LEVEL: i32 = ("compression.lz4.level", Int(1, 17), "9").topic("compression.lz4.level")
            "The level at which a batch is recompressed as lz4. As in Kafka, 9 selects the fast compressor.";
        COMPRESSION_ZSTD_LEVEL: i32 = ("compression.zstd.level", Int(-131072, 22), "3").topic("compression.zstd.level")
            "The level at which a batch is recompressed as zstd.";
        MESSAGE_MAX_DECOMPRESSED_BYTES: usize = ("message.max.decompressed.bytes", Int(1, INT), "67108864")
            "The largest batch, once it is decompressed.";
        LOG_MESSAGE_TIMESTAMP_TYPE: String =
            ("log.message.timestamp.type", Choice(&["CreateTime", "LogAppendTime"]), "CreateTime")
            .topic("message.timestamp.type")
            "Whether a record keeps its producer's timestamp or gets the leader's.";
        LOG_MESSAGE_TIMESTAMP_BEFORE_MAX_MS: Option<Duration> =
            ("log.message.timestamp.before.max.ms", Long(0, LONG), NEVER).topic("message.timestamp.before.max.ms")
            "How far a producer's timestamp may lie before the leader's clock.";
        LOG_MESSAGE_TIMESTAMP_AFTER_MAX_MS: Option<Duration> =
            ("log.message.timestamp.after.max.ms", Long(0, LONG), NEVER).topic("message.timestamp.after.max.ms")
            "How far a producer's timestamp may lie after the leader's clock.";
        LOG_MESSAGE_TIMESTAMP_DIFFERENCE_MAX_MS: Option<Duration> =
            ("log.message.timestamp.difference.max.ms", Long(0, LONG), NEVER)
            .topic("message.timestamp.difference.max.ms")
            "How far a producer's timestamp may lie from the leader's clock, in a direction that has no limit of its \
             own.";
    }

    "Segments and disks" {
        LOG_SEGMENT_BYTES: u64 = ("log.segment.bytes", Int(14, INT), "1073741824").topic("segment.bytes")
            "The size at which a new segment is started.";
        LOG_ROLL_MS: Duration = ("log.roll.ms", Long(1, LONG), "604800000")
            .topic("segment.ms").or(&[("log.roll.hours", HOUR)])
            "The age at which a new segment is started.";
        LOG_ROLL_HOURS: i32 = ("log.roll.hours", Int(1, INT), "168")
            "log.roll.ms in hours, if that is not set.";
        LOG_ROLL_JITTER_MS: Duration = ("log.roll.jitter.ms", Long(0, LONG), "0")
            .topic("segment.jitter.ms").or(&[("log.roll.jitter.hours", HOUR)])
            "Each segment's age limit is shorter by up to this much, so that partitions do not all roll at once.";
        LOG_ROLL_JITTER_HOURS: i32 = ("log.roll.jitter.hours", Int(0, INT), "0")
            "log.roll.jitter.ms in hours, if that is not set.";
        LOG_INDEX_SIZE_MAX_BYTES: usize = ("log.index.size.max.bytes", Int(4, INT), "10485760")
            .topic("segment.index.bytes")
            "A new segment is started when the offset index or the time index has reached this size.";
        LOG_INDEX_INTERVAL_BYTES: u64 = ("log.index.interval.bytes", Int(0, INT), "4096").topic("index.interval.bytes")
            "The bytes of log between two index entries.";
        LOG_FLUSH_INTERVAL_MESSAGES: Option<u64> = ("log.flush.interval.messages", Long(1, LONG), NEVER)
            .topic("flush.messages").cluster_only()
            "The records between two fsyncs. With 1, every in-sync replica has synced a write before it is \
             acknowledged.";
        LOG_FLUSH_INTERVAL_MS: Option<Duration> = ("log.flush.interval.ms", Long(0, LONG), NEVER)
            .topic("flush.ms").or(&[("log.flush.scheduler.interval.ms", 1)])
            "The longest that a record waits for an fsync.";
        LOG_FLUSH_SCHEDULER_INTERVAL_MS: Option<Duration> = ("log.flush.scheduler.interval.ms", Long(0, LONG), NEVER)
            "Stands in for log.flush.interval.ms, if that is not set.";
        LOG_SCRUB_INTERVAL_MS: Option<Duration> = ("log.scrub.interval.ms", Long(-1, LONG), "86400000")
            "The time between two checks of old segments for damage, after the one at each start. -1 turns the checks \
             off.";
        LOG_SCRUB_MAX_BYTES_PER_SECOND: u64 = ("log.scrub.max.bytes.per.second", Long(1, LONG), "33554432")
            "The fastest that those checks read. A segment in which a read has failed is checked at full speed.";
        LOG_SET_ASIDE_MAX_BYTES: u64 = ("log.set.aside.max.bytes", Long(0, LONG), "1073741824")
            "The most bytes of truncated records that a broker keeps. The oldest go first.";
        LOG_SET_ASIDE_RETENTION_MS: Option<Duration> = ("log.set.aside.retention.ms", Long(-1, LONG), "604800000")
            "How long a broker keeps what it has set aside. -1 sets no limit.";
    }

    "Retention and compaction" {
        LOG_CLEANUP_POLICY: Vec<String> = ("log.cleanup.policy", Choices(&["compact", "delete"]), "delete")
            .topic("cleanup.policy").cluster_only()
            "Whether old segments are deleted, compacted to the latest value of each key, or both.";
        LOG_RETENTION_MS: Option<Duration> = ("log.retention.ms", Long(i64::MIN, LONG), "604800000")
            .topic("retention.ms").or(&[("log.retention.minutes", MINUTE), ("log.retention.hours", HOUR)])
            "A segment is deleted when its newest record is this old. A negative value keeps it for ever.";
        LOG_RETENTION_MINUTES: Option<i64> = ("log.retention.minutes", Long(i64::MIN, LONG), "")
            "log.retention.ms in minutes, if that is not set.";
        LOG_RETENTION_HOURS: Option<i64> = ("log.retention.hours", Long(i64::MIN, LONG), "168")
            "log.retention.ms in hours, if neither that nor log.retention.minutes is set.";
        LOG_RETENTION_BYTES: Option<u64> = ("log.retention.bytes", Long(i64::MIN, LONG), "-1").topic("retention.bytes")
            "A partition's oldest segment is deleted while the rest hold this much. A negative value sets no limit.";
        LOG_RETENTION_CHECK_INTERVAL_MS: Duration = ("log.retention.check.interval.ms", Long(1, LONG), "300000")
            "The time between two looks for segments to delete.";
        LOG_INITIAL_TASK_DELAY_MS: Duration = ("log.initial.task.delay.ms", Long(0, LONG), "30000")
            "The time from a broker's start to the first such look.";
        LOG_CLEANER_ENABLE: bool = ("log.cleaner.enable", Boolean, "true")
            "Whether this broker compacts.";
        LOG_CLEANER_BACKOFF_MS: Duration = ("log.cleaner.backoff.ms", Long(0, LONG), "15000").cluster()
            "How long the cleaner rests when there is nothing to compact.";
        LOG_CLEANER_DEDUPE_BUFFER_SIZE: usize = ("log.cleaner.dedupe.buffer.size", Long(1024, LONG), "134217728")
            .cluster()
            "The most memory that the cleaner uses for keys.";
        LOG_CLEANER_IO_MAX_BYTES_PER_SECOND: f64 =
            ("log.cleaner.io.max.bytes.per.second", Double(1.0, f64::MAX), "1.7976931348623157E308").cluster()
            "The fastest that the cleaner reads.";
        LOG_CLEANER_DELETE_RETENTION_MS: Duration = ("log.cleaner.delete.retention.ms", Long(0, LONG), "86400000")
            .topic("delete.retention.ms")
            "The least time for which a tombstone is kept. It also stays until every replica has it on disk.";
        LOG_CLEANER_MIN_CLEANABLE_RATIO: f64 = ("log.cleaner.min.cleanable.ratio", Double(0.0, 1.0), "0.5")
            .topic("min.cleanable.dirty.ratio")
            "The share of a log that must be new since its last compaction for another to start.";
        LOG_CLEANER_MIN_COMPACTION_LAG_MS: Duration = ("log.cleaner.min.compaction.lag.ms", Long(0, LONG), "0")
            .topic("min.compaction.lag.ms")
            "A record that is younger than this is not compacted.";
        LOG_CLEANER_MAX_COMPACTION_LAG_MS: Option<Duration> =
            ("log.cleaner.max.compaction.lag.ms", Long(1, LONG), NEVER).topic("max.compaction.lag.ms")
            "A record that is older than this starts a compaction, whatever the share of new records.";
    }

    "Consumer groups" {
        GROUP_INITIAL_REBALANCE_DELAY_MS: Duration = ("group.initial.rebalance.delay.ms", Int(0, INT), "3000")
            "How long an empty group waits for more members before its first rebalance.";
        GROUP_MIN_SESSION_TIMEOUT_MS: Duration = ("group.min.session.timeout.ms", Int(0, INT), "6000")
            "The shortest session timeout that a member may ask for.";
        GROUP_MAX_SESSION_TIMEOUT_MS: Duration = ("group.max.session.timeout.ms", Int(0, INT), "1800000")
            "The longest session timeout that a member may ask for.";
        GROUP_MAX_SIZE: usize = ("group.max.size", Int(1, INT), "10000")
            "The most members of a classic group. Kafka's default is no limit.";
        GROUP_COORDINATOR_REBALANCE_PROTOCOLS: Vec<String> = (
            "group.coordinator.rebalance.protocols", Choices(&["classic", "consumer", "share", "streams"]),
            "classic,consumer"
        )
            "Without consumer in this list, group.protocol=consumer is refused. The classic protocol is always \
             served, and share and streams never.";
        GROUP_CONSUMER_SESSION_TIMEOUT_MS: Duration = ("group.consumer.session.timeout.ms", Int(1, INT), "45000")
            .group("consumer.session.timeout.ms")
            "A member of the consumer protocol is removed when it has been silent for this long.";
        GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: Duration =
            ("group.consumer.min.session.timeout.ms", Int(1, INT), "45000")
            "The least that group.consumer.session.timeout.ms may be.";
        GROUP_CONSUMER_MAX_SESSION_TIMEOUT_MS: Duration =
            ("group.consumer.max.session.timeout.ms", Int(1, INT), "60000")
            "The most that group.consumer.session.timeout.ms may be.";
        GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: Duration = ("group.consumer.heartbeat.interval.ms", Int(1, INT), "5000")
            .group("consumer.heartbeat.interval.ms")
            "The time between two heartbeats of a member of the consumer protocol.";
        GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: Duration =
            ("group.consumer.min.heartbeat.interval.ms", Int(1, INT), "5000")
            "The least that group.consumer.heartbeat.interval.ms may be.";
        GROUP_CONSUMER_MAX_HEARTBEAT_INTERVAL_MS: Duration =
            ("group.consumer.max.heartbeat.interval.ms", Int(1, INT), "15000")
            "The most that group.consumer.heartbeat.interval.ms may be.";
        GROUP_CONSUMER_MAX_SIZE: usize = ("group.consumer.max.size", Int(1, INT), "10000")
            "The most members of a group of the consumer protocol. Kafka's default is no limit.";
        GROUP_CONSUMER_ASSIGNORS: Vec<String> = ("group.consumer.assignors", Choices(ASSIGNORS), "uniform,range")
            "The assignors that members of the consumer protocol may choose. The first is the default.";
        GROUP_CONSUMER_MIGRATION_POLICY: String = (
            "group.consumer.migration.policy", Choice(&["bidirectional", "upgrade", "downgrade", "disabled"]),
            "bidirectional"
        )
            "Whether a group with members may change from the classic protocol to the consumer protocol (upgrade), \
             and back (downgrade).";
        GROUP_MEMORY_MAX_BYTES: usize = ("group.memory.max.bytes", Long(1, LONG), "536870912")
            "The most memory for the groups that a broker coordinates: their members, assignments and offsets.";
        OFFSET_METADATA_MAX_BYTES: usize = ("offset.metadata.max.bytes", Int(0, INT), "4096")
            "The most metadata that a committed offset carries.";
        OFFSETS_COMMIT_TIMEOUT_MS: Duration = ("offsets.commit.timeout.ms", Int(1, INT), "5000")
            "How long a commit waits for its replicas.";
        OFFSETS_RETENTION_MINUTES: Duration = ("offsets.retention.minutes", Int(1, INT), "10080")
            "How long offsets are kept once their group is empty or has left their topic.";
        OFFSETS_RETENTION_CHECK_INTERVAL_MS: Duration = ("offsets.retention.check.interval.ms", Long(1, LONG), "600000")
            "The time between two looks for expired offsets.";
        OFFSETS_TOPIC_NUM_PARTITIONS: i32 = ("offsets.topic.num.partitions", Int(1, INT), "50").controller()
            "The partitions of __consumer_offsets, when it is created.";
        OFFSETS_TOPIC_REPLICATION_FACTOR: i16 = ("offsets.topic.replication.factor", Short(1, i16::MAX), "3")
            .controller()
            "The replicas of __consumer_offsets. Unlike in Kafka, it starts with the brokers there are and grows as \
             more register.";
        OFFSETS_TOPIC_SEGMENT_BYTES: u64 = ("offsets.topic.segment.bytes", Int(14, INT), "104857600").controller()
            "The segment size of __consumer_offsets, when it is created.";
    }

    "Transactions" {
        TRANSACTION_MAX_TIMEOUT_MS: Duration = ("transaction.max.timeout.ms", Int(1, INT), "900000")
            "The longest transaction timeout that a producer may ask for.";
        TRANSACTIONAL_ID_EXPIRATION_MS: Duration = ("transactional.id.expiration.ms", Int(1, INT), "604800000")
            "How long a transactional id is kept after its last transaction.";
        TRANSACTION_MEMORY_MAX_BYTES: usize = ("transaction.memory.max.bytes", Long(1, LONG), "268435456")
            "The most memory for the transactional ids that a broker coordinates, and for their open transactions.";
        TRANSACTION_STATE_LOG_NUM_PARTITIONS: i32 = ("transaction.state.log.num.partitions", Int(1, INT), "50")
            .controller()
            "The partitions of __transaction_state, when it is created.";
        TRANSACTION_STATE_LOG_REPLICATION_FACTOR: i16 =
            ("transaction.state.log.replication.factor", Short(1, i16::MAX), "3").controller()
            "The replicas of __transaction_state. Unlike in Kafka, it starts with the brokers there are and grows as \
             more register.";
        TRANSACTION_STATE_LOG_MIN_ISR: i32 = ("transaction.state.log.min.isr", Int(1, INT), "2").controller()
            "The min.insync.replicas of __transaction_state, when it is created.";
        TRANSACTION_STATE_LOG_SEGMENT_BYTES: u64 = ("transaction.state.log.segment.bytes", Int(14, INT), "104857600")
            .controller()
            "The segment size of __transaction_state, when it is created.";
    }

    "Accepted for compatibility" {
        NUM_IO_THREADS: Option<u32> = ("num.io.threads", Int(1, INT), "").cluster()
            "No effect: requests are tasks, and a thread is started when a disk needs one.";
        NUM_NETWORK_THREADS: Option<u32> = ("num.network.threads", Int(1, INT), "").cluster()
            "No effect: connections are tasks, with no pool of threads.";
        NUM_REPLICA_FETCHERS: Option<u32> = ("num.replica.fetchers", Int(1, INT), "").cluster()
            "No effect: a leader pushes to each follower on one stream.";
        NUM_RECOVERY_THREADS_PER_DATA_DIR: Option<u32> = ("num.recovery.threads.per.data.dir", Int(1, INT), "")
            .cluster()
            "No effect: recovery sizes its own pool of threads.";
        BACKGROUND_THREADS: Option<u32> = ("background.threads", Int(1, INT), "").cluster()
            "No effect: a thread is started when background work needs one.";
        LOG_CLEANER_THREADS: Option<u32> = ("log.cleaner.threads", Int(0, INT), "").cluster()
            "No effect: one log is compacted at a time, so that one budget bounds the memory.";
        LOG_SEGMENT_DELETE_DELAY_MS: Duration = ("log.segment.delete.delay.ms", Long(0, LONG), "60000")
            .topic("file.delete.delay.ms")
            "No effect: Kafka waits so that reads under way can end. Here a read keeps its file open, so the files \
             go at once.";
        LOG_PREALLOCATE: bool = ("log.preallocate", Boolean, "false").topic("preallocate")
            "No effect: Kafka has this for Windows, and on Linux it only makes the file sparse, which reserves no \
             space.";
        LOG_MESSAGE_FORMAT_VERSION: String = ("log.message.format.version", Text, "3.0-IV1")
            .topic("message.format.version")
            "No effect: every batch is in format 2, as in Kafka 4, which has dropped the setting.";
        LOG_MESSAGE_DOWNCONVERSION_ENABLE: bool = ("log.message.downconversion.enable", Boolean, "true")
            .topic("message.downconversion.enable")
            "No effect: clients that need an older format are refused, as in Kafka 4, which has dropped the setting.";
        LOG_LOCAL_RETENTION_MS: i64 = ("log.local.retention.ms", Long(-2, LONG), "-2").topic("local.retention.ms")
            "No effect: there is no tiered storage.";
        LOG_LOCAL_RETENTION_BYTES: i64 = ("log.local.retention.bytes", Long(-2, LONG), "-2")
            .topic("local.retention.bytes")
            "No effect: there is no tiered storage.";
        REMOTE_LOG_STORAGE_SYSTEM_ENABLE: bool = ("remote.log.storage.system.enable", Off(NO_TIERS), "false")
            "There is no tiered storage.";
        REMOTE_STORAGE_ENABLE: bool = ("remote.storage.enable", Off(NO_TIERS), "false").topic_only()
            "There is no tiered storage.";
        REMOTE_LOG_COPY_DISABLE: bool = ("remote.log.copy.disable", Boolean, "false").topic_only()
            "No effect: there is no tiered storage.";
        REMOTE_LOG_DELETE_ON_DISABLE: bool = ("remote.log.delete.on.disable", Boolean, "false").topic_only()
            "No effect: there is no tiered storage.";
        REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND: Option<u64> =
            ("replica.alter.log.dirs.io.max.bytes.per.second", Long(0, LONG), "").cluster()
            "No effect: a node has one data directory.";
    }
}
