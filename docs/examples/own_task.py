import evalkit


class Parcels(evalkit.NeedleTask):
    """Several parcels' numbers lie in the haystack. A reply gets credit for each one that it names."""

    name = "parcels"
    instruction = "The text below mentions some parcels. You will be asked for their numbers."
    max_new_tokens = 32
    count: int = 2

    def puzzle(self, draws):
        numbers = [draws.number() for _ in range(self.count)]
        needles = [f"A parcel came with the number {number}." for number in numbers]
        return evalkit.Puzzle(needles, "What are the parcels' numbers?", "The parcels' numbers are", numbers)

    def grade(self, sample, reply):
        return sum(number in reply for number in sample.references) / len(sample.references)
