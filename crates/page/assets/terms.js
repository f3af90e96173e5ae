// The glossary, for the page and for the lessons in a terminal. src/glossary.rs reads the same text.
// An entry is a line of names, and then what they mean. A name also stands for its plural in -s.

export const TERMS = `
record
One message: a value, perhaps a key, and a time. Records are only ever added, and never changed.

log
A row of records in the order of their arrival. New records go on its end.

topic
A name under which records of one kind are kept, such as orders.

partition
One of the logs that a topic is split into. Order is kept within a partition, and not between partitions.

offset
The number of a record within its partition, counted from 0.

broker
A server that stores partitions, takes records from producers and hands them to consumers.

producer
A program that writes records.

consumer
A program that reads records. Reading removes nothing, so any number of consumers can read the same ones.

key
A label on a record, such as a customer's name. It decides the partition, so records with one key stay in order.

partitioner
The part of a producer that picks a partition for each record.

hash
A number that is computed from a key, and is always the same for the same key.

sticky
Staying with one choice for as long as possible: a producer with its partition, or a partition with its consumer.

round-robin
Taking turns: each record goes to the next partition.

batch, batches
Records for one partition that are sent, stored and copied as one piece.

linger, linger.ms
How long a producer waits for more records before it sends a batch that is not full.

acknowledgement, acknowledged, acknowledge
A broker's answer to a producer, which says that a write has succeeded.

segment
One of the files that a log is stored in. When it is full, it is closed and a new one begins.

active segment
A log's newest file, and the only one that grows.

index, indexes
A small file beside a segment, which says at which byte some of its offsets are, so that a read can jump there.

retention
The rule that deletes a log's oldest segments, when they are too old or the log is too large.

compaction, compacted
Removing each record for whose key there is a later one, so that the latest value of every key is left.

cleaner
The background task of a broker that does compaction.

tombstone
A record with a key and no value. It says that the key is deleted, and compaction later removes it too.

log start
The first offset that a log still has.

log end
The offset that the next record of this copy of the log will get.

consumer group, group
Consumers that share the work of reading. Each partition is read by just one of them at a time.

member
One consumer in a group.

position
The offset of the next record that a consumer will read. Only the consumer knows it, in its memory.

committed offset, offset commit
A bookmark that a group stores in the cluster. Whoever gets the partition next starts reading there.

lag
How many records a reader still has before it.

coordinator
The broker that looks after one group, or after one producer's transactions.

rebalance, rebalancing
Sharing a group's partitions out again, because a member has come or gone.

generation
A number that counts a group's rebalances, so that a member which has missed one can be told apart.

eager
A way to rebalance in which every member first gives up all of its partitions.

cooperative
A way to rebalance in which a member gives up only the partitions that move.

KIP-848
Kafka's newer way to rebalance, in which the coordinator moves each partition on its own and nobody waits for all.

heartbeat
A small message, sent again and again, which says that its sender is alive.

replica
One copy of a partition, on one broker.

leader
The replica that takes a partition's writes. The others copy from it.

follower
A replica that copies the leader's log, and can take over from it.

ISR, in-sync replica, in sync, in-sync
The in-sync replicas: the leader, and the followers that keep up with it. Each has every committed record.

out of sync
Said of a replica that has fallen behind or is away. Writes do not wait for it, and it may lack committed records.

evicted
Taken out of the in-sync replicas, for having kept the leader waiting too long.

committed record, not committed
A record is committed once every in-sync replica has it. Only then may consumers read it.

high watermark
The offset up to which every in-sync replica has the log. Consumers read only what is before it.

acks=all
A producer's choice to be answered only when every in-sync replica has its write.

acks=1
A producer's choice to be answered as soon as the leader has its write, before any copy is made.

min.insync.replicas, minimum ISR
The fewest in-sync replicas with which a partition still takes acks=all writes, and commits records.

replica.lag.time.max.ms
The setting for how long a follower may keep the leader waiting before it is no longer in sync.

under-replicated
Said of a partition that works, but has a replica which is not in sync.

offline
Said of a partition that has no leader. Nobody can write to it or read from it.

controller
A server that decides which replica leads each partition. Of several, one is active and the others stand by.

metadata
What the controllers keep: which brokers and topics there are, and each partition's leader and in-sync replicas.

election, elect, elected
Choosing a new leader. The active controller chooses those of partitions, and the controllers vote on their own.

failover
The move of a job from a server that has failed to one that works.

leader epoch
A number that goes up whenever a partition's leader changes. Each batch carries the one in which it was written.

truncation, truncate
Cutting records off the end of a replica's log, because the leader does not have them.

idempotent, idempotence
Safe to repeat. Such a producer numbers its batches, so a broker stores one only once, however often it is sent.

unclean election
Making a replica the leader although it may lack committed records. The partition works again, and those are lost.

eligible
Said of a replica that is no longer in sync but still has every committed record, and so may become the leader.

unverified
Said of a replica that had every committed record, but has crashed since and may have lost the latest.

flush, flushed, fsync
Forcing what was written from memory onto the disk, where it outlasts a loss of power.

fenced
Shut out. A fenced broker leads nothing and is in sync nowhere. A fenced producer's writes are refused.

zombie
A process that has been replaced, does not know it, and carries on.

Raft
The method by which the controllers agree: they vote for one, whose decisions count once a majority has stored them.

voter
A controller, as one of those that vote and store decisions.

quorum, majority
More than half of the controllers. That many must be up and in touch for anything to be decided.

term
A number that goes up with each election among the controllers. A term has at most one winner.

commit point
The place in the controllers' log up to which a majority has stored it. Decisions before it are final.

standby
A controller that is not the active one. It stores every decision, and is ready to take over.

transaction
Writes to one or more partitions that count all together when it is committed, or not at all when it is aborted.

transactional id
The lasting name of a producer that uses transactions. Only the latest process to use it may write.

producer epoch
A number that goes up when a new process takes over a transactional id. Requests with an older one are refused.

marker
An entry in a log which says that a transaction was committed or aborted. It takes an offset, and no program sees it.

last stable offset
Where the oldest transaction that is still open begins. A read_committed consumer stops there.

read_committed
A consumer's choice to get a transaction's records only once it is committed, and never if it is aborted.

grey failure
A failure in which a server is alive and says so, but cannot do its work.

suspect
Said of a broker that is alive, but shows signs that it cannot do its work.

rack
A name for brokers that may fail together, such as those in one building. Replicas are spread over racks.

drain
Moving every replica off a broker, so that it can be taken away.

reassignment
Moving a partition's replicas to other brokers. The new ones catch up before the old ones are dropped.

checker
The lab's own test. It reads a log back, and compares it with what the producer was told.
`;
