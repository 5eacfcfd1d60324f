# The errors that a teacher injects into maths solutions. The kinds are published, and so are the
# shares of the four analyses. Matching the two, and the wording, are ours.
teacher:
  error_kinds:
    - name: inconsistency
      share: 4
      needs_earlier_step: true
      description: it uses a value or claim that contradicts what an earlier step established.
    - name: calculation
      share: 2
      description: its method is right, but one piece of arithmetic or algebra comes out wrong.
    - name: goal drift
      share: 1
      description: it turns to something other than what the problem asks for.
    - name: logic
      share: 1
      description: it draws a plausible conclusion that does not follow, or misapplies a rule.
