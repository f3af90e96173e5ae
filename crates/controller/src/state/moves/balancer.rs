//! Spreads replicas, or leaderships, evenly over brokers with the fewest changes.
//!
//! This is a minimum-cost flow, solved by successive shortest paths on a graph whose nodes are the brokers. An edge
//! from one broker to another means that some partition can exchange the first for the second. It costs 1 if that adds
//! a copy, -1 if it saves one, and otherwise 0. Passing one unit along a path lowers the load of its first broker and
//! raises that of its last. When no path makes the loads more even, or cheaper while as even, the result is optimal.

/// The partition to exchange is the best of this many candidates. Looking at all would take quadratic time.
const CANDIDATES: usize = 32;
const COSTS: [i64; 3] = [-1, 0, 1];

/// A broker, by its index in [`Balancer::new`].
pub type Broker = usize;

#[derive(Clone, Copy)]
pub struct BrokerSlot {
    /// Brokers of one rack have the same number.
    pub rack: usize,
    /// Whether it may be chosen.
    pub is_open: bool,
}

/// The brokers of one partition's replicas, or the one broker of its leader.
#[derive(Default)]
pub struct Choice {
    /// The topics are numbered from 0.
    pub topic: usize,
    pub chosen: Vec<Broker>,
    /// The brokers that cost nothing to choose.
    pub original: Vec<Broker>,
    /// The chosen brokers that have to stay.
    pub pinned: Vec<Broker>,
    /// The only brokers that may be chosen, if not all may.
    pub allowed: Option<Vec<Broker>>,
}

pub struct Balancer<'a> {
    brokers: &'a [BrokerSlot],
    choices: Vec<Choice>,
    loads: Vec<i64>,
    /// For each topic, the load of each broker.
    topic_loads: Vec<Vec<i32>>,
    /// For each pair of brokers, the number of partitions that can make the exchange at each of [`COSTS`].
    edges: Vec<Vec<[i64; 3]>>,
    /// The partition at which the next search for candidates starts.
    cursor: usize,
}

/// The best known path to a broker. A lower value is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    negated_source_load: i64,
    cost: i64,
    hops: usize,
}

impl<'a> Balancer<'a> {
    pub fn new(brokers: &'a [BrokerSlot], choices: Vec<Choice>) -> Self {
        let topics = choices.iter().map(|choice| choice.topic + 1).max().unwrap_or(0);
        let mut balancer = Self {
            brokers,
            choices,
            loads: vec![0; brokers.len()],
            topic_loads: vec![vec![0; brokers.len()]; topics],
            edges: vec![vec![[0; 3]; brokers.len()]; brokers.len()],
            cursor: 0,
        };
        (0..balancer.choices.len()).for_each(|index| balancer.count(index, 1));
        balancer
    }

    /// Returns the chosen brokers of each partition.
    pub fn solve(mut self) -> Vec<Vec<Broker>> {
        for index in 0..self.choices.len() {
            while let Some((from, to)) = self.required_exchange(&self.choices[index]) {
                self.exchange(index, from, to);
            }
        }
        while let Some(path) = self.best_path()
            && path.windows(2).all(|hop| self.pass_one(hop[0], hop[1]))
        {}
        self.choices.into_iter().map(|choice| choice.chosen).collect()
    }

    /// Returns an exchange that takes a partition off a closed broker, or spreads it over more racks.
    fn required_exchange(&self, choice: &Choice) -> Option<(Broker, Broker)> {
        let load = |broker: Broker| (self.topic_loads[choice.topic][broker], self.loads[broker]);
        let from = choice
            .movable()
            .max_by_key(|&from| (!self.brokers[from].is_open, self.rack_mates(choice, from), load(from)))?;
        let mates_after =
            |to: Broker| self.rack_mates(choice, to) - usize::from(self.brokers[to].rack == self.brokers[from].rack);
        let to = self.destinations(choice).min_by_key(|&to| (mates_after(to), load(to)))?;
        (!self.brokers[from].is_open || mates_after(to) + 1 < self.rack_mates(choice, from)).then_some((from, to))
    }

    /// Returns the brokers of the path that gains the most, if any gains. This is Bellman-Ford from all brokers at once.
    fn best_path(&self) -> Option<Vec<Broker>> {
        let brokers = 0..self.brokers.len();
        let mut paths: Vec<_> =
            self.loads.iter().map(|load| Path { negated_source_load: -load, cost: 0, hops: 0 }).collect();
        let mut previous = vec![None; paths.len()];
        let mut is_pending = vec![true; paths.len()];
        for _ in brokers.clone() {
            for from in brokers.clone() {
                if !std::mem::take(&mut is_pending[from]) {
                    continue;
                }
                for to in brokers.clone() {
                    let Some(cost) = self.edge_cost(from, to) else { continue };
                    let longer = Path { cost: paths[from].cost + cost, hops: paths[from].hops + 1, ..paths[from] };
                    if longer < paths[to] {
                        paths[to] = longer;
                        previous[to] = Some(from);
                        is_pending[to] = true;
                    }
                }
            }
        }
        let change = |to: Broker| (self.loads[to] + 1 + paths[to].negated_source_load, paths[to].cost);
        let last = brokers.min_by_key(|&to| change(to)).filter(|&to| change(to) < (0, 0))?;
        let mut path: Vec<_> = std::iter::successors(Some(last), |&to| previous[to]).take(paths.len() + 1).collect();
        path.reverse();
        (path.len() <= paths.len()).then_some(path)
    }

    /// Makes one of the cheapest exchanges between two brokers, in the topic that is the most uneven between them.
    /// Returns whether there was one.
    fn pass_one(&mut self, from: Broker, to: Broker) -> bool {
        let Some(cost) = self.edge_cost(from, to) else { return false };
        let fits = |choice: &Choice| {
            choice.movable().any(|broker| broker == from)
                && self.may_choose(choice, to)
                && self.exchange_cost(choice, from, to) == Some(cost)
        };
        let order = (self.cursor..self.choices.len()).chain(0..self.cursor);
        let candidates: Vec<_> = order.filter(|&index| fits(&self.choices[index])).take(CANDIDATES).collect();
        let shortfall = |index: &&usize| {
            let loads = &self.topic_loads[self.choices[**index].topic];
            loads[to] - loads[from]
        };
        let (Some(&index), Some(&last)) = (candidates.iter().min_by_key(shortfall), candidates.last()) else {
            return false;
        };
        self.cursor = last;
        self.exchange(index, from, to);
        true
    }

    fn exchange(&mut self, index: usize, from: Broker, to: Broker) {
        self.count(index, -1);
        self.choices[index].chosen.iter_mut().filter(|broker| **broker == from).for_each(|broker| *broker = to);
        self.count(index, 1);
    }

    /// Adds a partition to the loads and the edges, or with a `sign` of -1 takes it out.
    fn count(&mut self, index: usize, sign: i32) {
        let mut edges = std::mem::take(&mut self.edges);
        let choice = &self.choices[index];
        for from in choice.movable() {
            for to in self.destinations(choice) {
                if let Some(cost) = self.exchange_cost(choice, from, to) {
                    edges[from][to][(cost - COSTS[0]) as usize] += i64::from(sign);
                }
            }
        }
        self.edges = edges;
        for &broker in &choice.chosen {
            self.loads[broker] += i64::from(sign);
            self.topic_loads[choice.topic][broker] += sign;
        }
    }

    fn edge_cost(&self, from: Broker, to: Broker) -> Option<i64> {
        self.edges[from][to].iter().position(|count| *count > 0).map(|class| COSTS[class])
    }

    /// Returns `None` if the exchange would crowd the partition into fewer racks.
    fn exchange_cost(&self, choice: &Choice, from: Broker, to: Broker) -> Option<i64> {
        let keeps_spread = self.brokers[from].rack == self.brokers[to].rack
            || self.rack_mates(choice, to) < self.rack_mates(choice, from);
        let copies = |broker| i64::from(!choice.original.contains(&broker));
        keeps_spread.then(|| copies(to) - copies(from))
    }

    fn destinations(&self, choice: &Choice) -> impl Iterator<Item = Broker> {
        (0..self.brokers.len()).filter(move |&broker| self.may_choose(choice, broker))
    }

    fn may_choose(&self, choice: &Choice, broker: Broker) -> bool {
        self.brokers[broker].is_open
            && !choice.chosen.contains(&broker)
            && choice.allowed.as_ref().is_none_or(|allowed| allowed.contains(&broker))
    }

    /// Returns how many of the chosen brokers are in this broker's rack.
    fn rack_mates(&self, choice: &Choice, broker: Broker) -> usize {
        choice.chosen.iter().filter(|other| self.brokers[**other].rack == self.brokers[broker].rack).count()
    }
}

impl Choice {
    fn movable(&self) -> impl Iterator<Item = Broker> {
        self.chosen.iter().copied().filter(|broker| !self.pinned.contains(broker))
    }
}
